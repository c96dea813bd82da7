// Rewrites a copy of the model into the ops that are quickest as nodes.
//
// A device fuses what onnxruntime runs node by node, and there a Where or a
// ReduceLogSumExp costs as much as ten multiplications.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Decompose.h"

#include "mlir/IR/PatternMatch.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

/// Whether a count that the body defines, and that is `mentioned` outside it,
/// cannot be read off the results.
static bool hidesCount(NodeOp node, const DenseSet<Extent> &mentioned) {
  return llvm::any_of(node.getOps<ReadExtentOp>(), [&](ReadExtentOp read) {
    return mentioned.contains(read.getCount()) &&
           llvm::none_of(node.getResults(), [&](Value result) {
             return llvm::is_contained(shapeOf(result), read.getCount());
           });
  });
}

static bool needsDecomposing(Operation *op) {
  if (isa<ConvOp, ConvTransposeOp, ConvKernelOp>(op))
    return dtypeOf(op->getResult(0)) == DType::F64;
  return isa<AttentionOp, AttentionGradOp, GeluSlopeOp, LiveIndexOp>(op);
}

/// exp(x - log_sum_exp(x))  ->  softmax(x)
static Value findSoftmax(GraphBuilder &b, ExpOp op) {
  auto shifted = op.getInput().getDefiningOp<SubOp>();
  auto spread =
      shifted ? shifted.getRhs().getDefiningOp<BroadcastOp>() : nullptr;
  auto total = spread ? spread.getInput().getDefiningOp<ReduceOp>() : nullptr;
  if (!total || total.getKind() != Reduction::LogSumExp ||
      total.getInput() != shifted.getLhs() || total.getAxes().size() != 1 ||
      spread.getAxes() != AxesRef(getAxes(rankOf(op), total.getAxes())))
    return {};
  return b.make<SoftmaxOp>(shifted.getLhs(), total.getAxes()[0], /*log=*/false);
}

/// c ? x - 1 : x  ->  x - cast(c)
static Value subtractCondition(GraphBuilder &b, WhereOp op) {
  Operation *less = op.getOnTrue().getDefiningOp();
  if (!isa_and_present<SubOp, AddOp>(less) || typeOf(op).isBool() ||
      less->getOperand(0) != op.getOnFalse() ||
      getSplat(less->getOperand(1)) != (isa<SubOp>(less) ? 1 : -1))
    return {};
  return b(op.getOnFalse()) - b.cast(op.getCondition(), elementTypeOf(op));
}

/// c ? softmax(c ? x : y) : z  ->  c ? softmax(x) : z, if c holds for whole
/// rows
static void dropInnerGuard(WhereOp op) {
  auto softmax = op.getOnTrue().getDefiningOp<SoftmaxOp>();
  auto rows = op.getCondition().getDefiningOp<BroadcastOp>();
  if (!softmax || !rows || !softmax->hasOneUse() ||
      llvm::is_contained(rows.getAxes(), softmax.getAxis()))
    return;
  auto inner = softmax.getInput().getDefiningOp<WhereOp>();
  if (inner && inner.getCondition() == op.getCondition())
    softmax.getInputMutable().set(inner.getOnTrue());
}

/// Whether `op` gives a product, or a sum of them. If such a gradient is not
/// finite in one place, it is not in a whole row, so masking cannot rescue it.
static bool isMixed(Operation *op, const DenseSet<Value> &mixed) {
  auto isKnown = [&](Value value) { return mixed.contains(value); };
  if (isa<AddOp, SubOp>(op))
    return llvm::all_of(op->getOperands(), isKnown);
  if (isa<MulOp, DivOp>(op))
    return isKnown(op->getOperand(0)) &&
           (isKnown(op->getOperand(1)) || getSplat(op->getOperand(1)));
  if (isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, GatherOp, DropoutOp>(
          op))
    return isKnown(op->getOperand(0));
  if (auto pad = dyn_cast<PadOp>(op))
    return isKnown(pad.getInput()) && getSplat(pad.getFill()) == 0;
  if (isa<ConcatOp>(op))
    return llvm::all_of(op->getOperands(), isKnown);
  if (auto scatter = dyn_cast<ScatterOp>(op))
    return getSplat(scatter.getInput()) && isKnown(scatter.getUpdates());
  return isa<MatMulOp, ConvOp, ConvTransposeOp>(op);
}

/// The gradient of a relu: relu(x) <= 0 ? 0 : g  ->  g * cast(0 < relu(x))
static Value multiplyByCondition(GraphBuilder &b, WhereOp op,
                                 DenseSet<Value> &mixed) {
  auto isDead = op.getCondition().getDefiningOp<LessOrEqualOp>();
  if (!isDead || getSplat(isDead.getRhs()) != 0 ||
      !isDead.getLhs().getDefiningOp<ReluOp>() ||
      getSplat(op.getOnTrue()) != 0 || !mixed.contains(op.getOnFalse()))
    return {};
  Value product = b(op.getOnFalse()) *
                  b.cast(less(0, b(isDead.getLhs())), elementTypeOf(op));
  mixed.insert(product);
  return product;
}

/// The comparison in `x < y or isnan(y)`, which a max pool chooses by, or null.
static LessOp getContest(Value condition) {
  auto either = condition.getDefiningOp<OrOp>();
  auto less = either ? either.getLhs().getDefiningOp<LessOp>() : nullptr;
  auto isNaN = either ? either.getRhs().getDefiningOp<IsNaNOp>() : nullptr;
  return less && isNaN && isNaN.getInput() == less.getRhs() ? less : nullptr;
}

/// With c = x < y or isnan(y), and for its gradient:
///   c ? y : x  ->  max(x, y)
///   c ? g : 0  ->  g * cast(c)
///   c ? 0 : g  ->  g * cast(not c)
static Value settleContest(GraphBuilder &b, WhereOp op, LessOp contest,
                           DenseSet<Value> &mixed) {
  if (op.getOnTrue() == contest.getRhs() && op.getOnFalse() == contest.getLhs())
    return max(b(contest.getLhs()), b(contest.getRhs()));
  bool isLoser = getSplat(op.getOnTrue()) == 0;
  Value gradient = isLoser ? op.getOnFalse() : op.getOnTrue();
  if (!mixed.contains(gradient) || (!isLoser && getSplat(op.getOnFalse()) != 0))
    return {};
  Array condition = b(op.getCondition());
  Value product =
      b(gradient) * b.cast(isLoser ? ~condition : condition, elementTypeOf(op));
  mixed.insert(product);
  return product;
}

/// In a batch norm's gradient, with a vector a, so that a node takes the sum:
///   g - a - y * k  ->  g - (y * k + a)
static Value gatherAffineTerms(GraphBuilder &b, SubOp op) {
  auto centred = op.getLhs().getDefiningOp<SubOp>();
  auto scaled = op.getRhs().getDefiningOp<MulOp>();
  if (!centred || !scaled || !centred.getRhs().getDefiningOp<BroadcastOp>() ||
      !isBatchNormalized(scaled.getLhs()))
    return {};
  return b(centred.getLhs()) - (b(scaled) + b(centred.getRhs()));
}

/// The gradient of y = x * s, with s = sigmoid(x), takes four nodes and not
/// six:
///   g * s + (1 - s) * s * (g * x)  ->  ((1 - s) * y + s) * g
static Value shortenSwishGradient(GraphBuilder &b, AddOp op) {
  for (unsigned side : {0, 1}) {
    auto direct = op->getOperand(side).getDefiningOp<MulOp>();
    auto through = op->getOperand(1 - side).getDefiningOp<MulOp>();
    auto s = direct ? direct.getRhs().getDefiningOp<SigmoidOp>() : nullptr;
    if (!s || !through)
      continue;
    Value g = direct.getLhs(), x = s.getInput();
    auto slope = through.getLhs().getDefiningOp<MulOp>();
    auto rest = slope ? slope.getLhs().getDefiningOp<SubOp>() : nullptr;
    auto term = through.getRhs().getDefiningOp<MulOp>();
    if (rest && getSplat(rest.getLhs()) == 1 && rest.getRhs() == s &&
        slope.getRhs() == s && term && term.getLhs() == g && term.getRhs() == x)
      return (b(rest) * (b(x) * b(s)) + b(s)) * b(g);
  }
  return {};
}

/// What to put in the place of `op`, or null.
static Value findQuicker(Operation *op, DenseSet<Value> &mixed) {
  GraphBuilder b(op);
  if (auto power = dyn_cast<ExpOp>(op))
    return findSoftmax(b, power);
  if (auto sum = dyn_cast<AddOp>(op)) {
    Value quicker = shortenSwishGradient(b, sum);
    return quicker ? quicker : interleaveTerms(b, sum);
  }
  if (auto slice = dyn_cast<SliceOp>(op)) {
    Value quicker = cutWeight(b, slice);
    return quicker ? quicker : takePhase(b, slice);
  }
  if (auto product = dyn_cast<MatMulOp>(op))
    return multiplyPieces(b, product);
  if (auto total = dyn_cast<ReduceOp>(op)) {
    Value quicker = reducePieces(b, total);
    return quicker ? quicker : sumOverHeads(b, total);
  }
  if (auto difference = dyn_cast<SubOp>(op))
    return gatherAffineTerms(b, difference);
  if (auto convolution = dyn_cast<ConvOp>(op))
    return convolveByTiles(b, convolution);
  if (auto gradient = dyn_cast<ConvKernelOp>(op))
    return convolveByProducts(b, gradient);
  if (auto gradient = dyn_cast<ConvTransposeOp>(op))
    return convolveWithMirror(b, gradient);
  auto choice = dyn_cast<WhereOp>(op);
  if (!choice)
    return {};
  if (LessOp contest = getContest(choice.getCondition()))
    return settleContest(b, choice, contest, mixed);
  dropInnerGuard(choice);
  if (Value difference = subtractCondition(b, choice))
    return difference;
  return multiplyByCondition(b, choice, mixed);
}

static void eraseDeadOps(Model model) {
  // A node that is kept whole may define a count, so it stays.
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(model.getBody())))
    if (!isa<OpaqueOp, NodeOp>(op) && isOpTriviallyDead(&op))
      op.erase();
}

void exporter::prepare(Model model, int64_t fileOpset, int64_t opset) {
  IRRewriter rewriter(model.getFunction());
  DenseSet<Extent> mentioned;
  for (Operation &op : model.getBody())
    walkExtents(&op, [&](Extent extent) {
      extent.walkSymbols([&](Extent symbol) { mentioned.insert(symbol); });
    });
  model.getFunction().walk([&](NodeOp node) {
    if (isUnchangedBetween(node, fileOpset, opset) &&
        !hidesCount(node, mentioned))
      return;
    Operation *yield = node.getBody()->getTerminator();
    rewriter.inlineBlockBefore(node.getBody(), node, node.getInputs());
    rewriter.replaceOp(node, yield->getOperands());
    rewriter.eraseOp(yield);
  });
  model.getFunction().walk([&](Operation *op) {
    if (!needsDecomposing(op))
      return;
    GraphBuilder b(op);
    rewriter.replaceOp(op, decompose(b, op));
  });
  eraseDeadOps(model);

  DenseSet<Value> mixed;
  for (Operation &op : model.getBody()) {
    Value quicker = findQuicker(&op, mixed);
    if (isMixed(&op, mixed))
      mixed.insert(quicker ? quicker : op.getResult(0));
    if (quicker)
      op.getResult(0).replaceAllUsesWith(quicker);
  }
  eraseDeadOps(model);
}
