#include "AttentionLayout.h"
#include "MatchGelu.h"
#include "Sinks.h"
#include "SpelledOutProducts.h"
#include "SplitQueries.h"
#include "StridedView.h"

#include "headwater/Dialect/Graph/Loop.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Dialect/Plan/Locality.h"
#include "headwater/Dialect/Plan/Plan.h"
#include "headwater/Runtime/KernelAbi.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Transforms/CSE.h"

namespace headwater {
#define GEN_PASS_DECL_CALLLIBRARIESPASS
#define GEN_PASS_DEF_CALLLIBRARIESPASS
#include "Libraries/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static Axes join(ArrayRef<Axes> groups) {
  Axes all;
  for (const Axes &group : groups)
    all.append(group);
  return all;
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

namespace {
struct Factor {
  Value value;
  ArrayRef<int64_t> labels;

  Axes getAxesOf(ArrayRef<int64_t> group) const {
    return llvm::map_to_vector<4>(group, [&](int64_t label) -> int64_t {
      return llvm::find(labels, label) - labels.begin();
    });
  }

  /// Puts `group` in the order of this factor's axes.
  void sort(Axes &group) const {
    llvm::sort(group, [&](int64_t first, int64_t second) {
      return llvm::find(labels, first) < llvm::find(labels, second);
    });
  }
};

/// A product as batches of matrices: which labels make up each of the axes.
struct Matrices {
  explicit Matrices(MatMulOp op);

  Factor lhs, rhs;
  Axes batch, rows, columns, depth;
};

/// What a library can do to a product on its way out.
struct Epilogue {
  double scale = 1;
  Value bias, addend;
  /// The value that the product and these ops give.
  Value result;
};
} // namespace

Matrices::Matrices(MatMulOp op)
    : lhs{op.getLhs(), op.getLhsAxes()}, rhs{op.getRhs(), op.getRhsAxes()} {
  int64_t rank = op.getType().getRank();
  for (int64_t label : llvm::seq(rank)) {
    bool isLeft = llvm::is_contained(lhs.labels, label);
    bool isRight = llvm::is_contained(rhs.labels, label);
    (isLeft && isRight ? batch : isLeft ? rows : columns).push_back(label);
  }
  llvm::copy_if(lhs.labels, std::back_inserter(depth),
                [&](int64_t label) { return label >= rank; });
  // The result's last axis is to be the one whose elements are adjacent.
  if (!rows.empty() && (columns.empty() || rows.back() > columns.back())) {
    std::swap(lhs, rhs);
    std::swap(rows, columns);
  }
  // Where two arrays have these axes in different orders, the smaller moves.
  auto size = [](Value value) { return plan::countOf(value).estimate(); };
  if (size(lhs.value) > size(op))
    lhs.sort(rows);
  if (size(rhs.value) > size(op))
    rhs.sort(columns);
  (size(rhs.value) > size(lhs.value) ? rhs : lhs).sort(depth);
}

static bool isMatrix(const StridedView &view) {
  auto runsAlong = [&](size_t inner, size_t outer) {
    return (view.shape[inner] == 1 || view.strides[inner] == 1) &&
           (view.shape[outer] == 1 ||
            isProvablyAtMost(view.shape[inner], view.strides[outer]));
  };
  return isProvablyAtMost(0, view.strides[0]) &&
         (runsAlong(2, 1) || runsAlong(1, 2));
}

/// `factor` with three axes, which run over these groups of labels.
static Value buildMatrices(GraphBuilder &b, Factor factor,
                           ArrayRef<Axes> labels) {
  auto groups = llvm::map_to_vector(
      labels, [&](const Axes &group) { return factor.getAxesOf(group); });
  for (const StridedView &view :
       {StridedView::get(factor.value), StridedView::getDense(factor.value)})
    if (auto matrices = view.collapse(groups); matrices && isMatrix(*matrices))
      return matrices->build(b);

  // A copy is cheapest if the axis whose elements are adjacent stays last.
  bool flips = llvm::is_contained(groups[1], rankOf(factor.value) - 1);
  Axes order = join({groups[0], groups[flips ? 2 : 1], groups[flips ? 1 : 2]});
  Axes copyLabels = llvm::map_to_vector<4>(
      order, [&](int64_t axis) { return factor.labels[axis]; });
  Factor copy = {b.transpose(factor.value, order), copyLabels};
  for (auto [group, groupLabels] : llvm::zip(groups, labels))
    group = copy.getAxesOf(groupLabels);
  return StridedView::getDense(copy.value).collapse(groups)->build(b);
}

/// The other operand of the one user of `value`, if that is an `Op`.
template <typename Op>
static Value getPartner(Value value) {
  auto op = value.hasOneUse() ? dyn_cast<Op>(*value.user_begin()) : Op();
  if (!op)
    return {};
  return op.getLhs() == value ? op.getRhs() : op.getLhs();
}

static Epilogue matchEpilogue(MatMulOp op, const Matrices &matrices) {
  Epilogue epilogue = {.result = op};
  Value &result = epilogue.result;
  auto advance = [&] { result = result.user_begin()->getResult(0); };
  if (!llvm::is_sorted(join({matrices.batch, matrices.rows, matrices.columns})))
    return epilogue;

  if (Value factor = getPartner<MulOp>(result); factor && getSplat(factor)) {
    // Libraries skip the product if the scale is 0, and so lose its NaNs.
    if (double scale = *getSplat(factor); std::isnormal(float(scale))) {
      epilogue.scale = scale;
      advance();
    }
  }
  if (Value term = getPartner<AddOp>(result)) {
    auto broadcast = term.getDefiningOp<BroadcastOp>();
    if (broadcast && broadcast.getAxes() == ArrayRef(matrices.columns)) {
      epilogue.bias = broadcast.getInput();
      advance();
    }
  }
  // Any other addend is better left to the kernel that reads the sum.
  if (Value term = getPartner<AddOp>(result); term && term.hasOneUse()) {
    auto reshape = term.getDefiningOp<ReshapeOp>();
    if ((reshape ? reshape.getInput() : term).getDefiningOp<plan::MatmulOp>()) {
      epilogue.addend = term;
      advance();
    }
  }
  // A scatter works in place, so it would need a pass to widen its input.
  auto cast =
      result.hasOneUse() ? dyn_cast<CastOp>(*result.user_begin()) : CastOp();
  if (cast && !epilogue.bias && !epilogue.addend && cast->hasOneUse() &&
      elementTypeOf(cast).isF32()) {
    auto scatter = dyn_cast<ScatterOp>(*cast->user_begin());
    if (scatter && scatter.getInput() == cast)
      advance();
  }
  return epilogue;
}

/// The gelu, or the gelu's slope, that a GPU can apply after the `epilogue`.
static GeluMatch findGelu(MatMulOp op, const Matrices &m,
                          const Epilogue &epilogue, bool isHopper) {
  constexpr int64_t alignment = 8;
  Value result = epilogue.result;
  if (!isHalf(result) || epilogue.addend || !m.batch.empty() ||
      !llvm::is_sorted(join({m.rows, m.columns})) ||
      !plan::divides(alignment, product(select(shapeOf(op), m.columns))))
    return {};
  // The runtime's own kernels take no more than this. Otherwise, a generated
  // kernel beats the one that they leave the gelu to.
  Extent depth =
      product(select(shapeOf(m.lhs.value), m.lhs.getAxesOf(m.depth)));
  bool suitsRuntime = isHopper && epilogue.scale == 1 &&
                      plan::divides(alignment, depth) &&
                      isProvablyAtMost(depth, kMostGeluDepth) &&
                      llvm::is_contained(m.depth, m.lhs.labels.back());
  if (GeluMatch gelu = matchGelu(result, /*mayBeExact=*/suitsRuntime))
    return gelu;
  return suitsRuntime && !epilogue.bias ? matchGeluSlope(result) : GeluMatch();
}

static void callMatmul(MatMulOp op, const CallLibrariesPassOptions &options) {
  Matrices m(op);
  Epilogue epilogue = matchEpilogue(op, m);
  GeluMatch gelu;
  if (options.onlyWithGelu) {
    gelu = findGelu(op, m, epilogue, options.hopper);
    if (!gelu)
      return;
    if (gelu.slopeAt)
      epilogue.result = gelu.value;
  }
  GraphBuilder b(epilogue.result.getDefiningOp());
  b.setLoc(op.getLoc());

  Value lhs = buildMatrices(b, m.lhs, {m.batch, m.rows, m.depth});
  Value rhs = buildMatrices(b, m.rhs, {m.batch, m.depth, m.columns});
  Shape shape = {shapeOf(lhs)[0], shapeOf(lhs)[1], shapeOf(rhs)[2]};
  auto reshape = [&](Value term, ArrayRef<Extent> to) {
    return term ? b.reshape(term, to) : Value();
  };
  Value bias = reshape(epilogue.bias, shape[2]);
  Value addend = reshape(epilogue.addend, shape);
  Value slopeAt = reshape(gelu.slopeAt, shape);
  Type type = typeOf(epilogue.result).withShape(shape);
  Type byproduct = gelu && !slopeAt ? type : Type();
  SmallVector<ReduceOp> sums;
  if (slopeAt)
    sums = findColumnSums(gelu.value, shape[2]);
  if (!sums.empty())
    byproduct = ArrayType::get({ceilDiv(shape[1], kSummedRows), shape[2]},
                               b.getF32Type());
  auto call = b.create<plan::MatmulOp>(
      type, byproduct, lhs, rhs, bias, addend, slopeAt, epilogue.scale,
      options.allowTf32 && elementTypeOf(op).isF32(), gelu.isExact);
  if (call.getGelu())
    gelu.value.replaceAllUsesWith(
        b.reshape(call.getGelu(), shapeOf(gelu.value)));
  for (ReduceOp sum : sums) {
    Value total = b.cast(b.sum(call.getColumnSums(), 0), elementTypeOf(sum));
    sum.replaceAllUsesWith(Value(b.reshape(total, shapeOf(sum))));
  }

  Axes labels = join({m.batch, m.rows, m.columns});
  Value result = b.reshape(call.getResult(), select(shapeOf(op), labels));
  epilogue.result.replaceAllUsesWith(b.transpose(
      result, Factor{result, labels}.getAxesOf(getAxes(rankOf(op)))));
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

static void readInPlace(OpOperand &operand) {
  GraphBuilder b(operand.getOwner());
  if (StridedView view = StridedView::get(operand.get()); suitsAttention(view))
    operand.set(view.build(b));
}

/// concat(dq, dk, dv) -> join(dq, dk, dv), which copies nothing.
static void writeInPlace(ConcatOp op) {
  SmallVector<Value> parts;
  Shape offsets;
  SmallVector<Attribute> strides;
  StridedView window = StridedView::getDense(op);
  for (Value input : op.getInputs()) {
    std::optional<StridedView> view =
        placeAttentionGradient(input, window.offset, window.strides);
    if (!view)
      return;
    parts.push_back(view->source);
    offsets.push_back(view->offset);
    strides.push_back(ExtentsAttr::get(op.getContext(), view->strides));
    window.offset +=
        shapeOf(input)[op.getAxis()] * window.strides[op.getAxis()];
  }
  GraphBuilder b(op);
  op.replaceAllUsesWith(Value(b.make<plan::JoinOp>(op.getType(), parts, offsets,
                                                   b.getArrayAttr(strides))));
}

template <typename Op>
static void callAttention(Op op) {
  for (OpOperand *operand :
       {&op.getQueryMutable(), &op.getKeyMutable(), &op.getValueMutable()})
    readInPlace(*operand);
  if constexpr (std::is_same_v<Op, AttentionGradOp>)
    readInPlace(op.getOutputGradMutable());
}

//===----------------------------------------------------------------------===//
// Convolutions
//===----------------------------------------------------------------------===//

/// Lets a convolution read `operand` in place, if it only has its axes in
/// another order. oneDNN copies such an operand faster than a kernel does.
static void readTransposed(OpOperand &operand) {
  StridedView view = StridedView::get(operand.get());
  if (product(view.shape) != typeOf(view.source).getNumElements())
    return;
  for (auto [extent, stride] : llvm::zip(view.shape, view.strides))
    if (extent != 1 && !isProvablyAtMost(1, stride))
      return;
  GraphBuilder b(operand.getOwner());
  operand.set(view.build(b));
}

//===----------------------------------------------------------------------===//
// The pass
//===----------------------------------------------------------------------===//

static void eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

static LogicalResult checkRunnable(func::FuncOp function) {
  SmallVector<Operation *> opaque;
  function.walk([&](Operation *op) {
    if (isa<OpaqueOp, LoopOp>(op))
      opaque.push_back(op);
  });
  if (opaque.empty())
    return success();
  InFlightDiagnostic error = emitError(function.getLoc());
  error << "cannot run " << opaque.size()
        << (opaque.size() == 1 ? " node: " : " nodes: ")
        << summarizeNodes(opaque);
  error.attachNote() << "docs/operators.md lists the ops that can run";
  return error;
}

namespace {
struct CallLibraries : headwater::impl::CallLibrariesPassBase<CallLibraries> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      eraseDeadOps(function.front());
      if (onlyWithGelu) {
        for (MatMulOp op : llvm::to_vector(function.getOps<MatMulOp>()))
          callMatmul(op, getOptions());
        eraseDeadOps(function.front());
        continue;
      }
      if (failed(checkRunnable(function)))
        return signalPassFailure();
      separateSinks(function.front());
      if (gpu)
        llvm::for_each(function.getOps<AttentionGradOp>(), splitQueries);
      llvm::for_each(function.getOps<ReduceOp>(), matchSpelledOutProduct);
      eraseDeadOps(function.front());
      for (Operation *op : llvm::map_to_vector(
               function.front(), [](Operation &op) { return &op; }))
        lower(op);
      // Products that need the same copy of a factor share it.
      IRRewriter rewriter(function);
      DominanceInfo dominance;
      eliminateCommonSubExpressions(rewriter, dominance, function);
      eraseDeadOps(function.front());
      for (ConcatOp op : function.getOps<ConcatOp>())
        writeInPlace(op);
      eraseDeadOps(function.front());
    }
  }

  CallLibrariesPassOptions getOptions() const {
    return {gpu, allowTf32, onlyWithGelu, hopper};
  }

  void lower(Operation *op) {
    if (auto matmul = dyn_cast<MatMulOp>(op)) {
      if (!matmul.getType().isFloat() || elementTypeOf(matmul).isF64())
        return;
      if (isOfTinyMatrices(matmul))
        spellOut(matmul);
      else
        callMatmul(matmul, getOptions());
    } else if (auto attention = dyn_cast<AttentionOp>(op)) {
      callAttention(attention);
    } else if (auto gradient = dyn_cast<AttentionGradOp>(op)) {
      callAttention(gradient);
    } else if (isa<plan::ConvolutionOp>(op) && !gpu) {
      llvm::for_each(op->getOpOperands(), readTransposed);
    } else if (auto broadcast = dyn_cast<BroadcastOp>(op)) {
      // One that only adds axes of extent 1 needs no kernel.
      Value input = broadcast.getInput();
      if (rankOf(input) != 0 && typeOf(input).getNumElements() ==
                                    broadcast.getType().getNumElements())
        broadcast.replaceAllUsesWith(
            GraphBuilder(op).reshape(input, shapeOf(broadcast)));
    }
  }
};
} // namespace
