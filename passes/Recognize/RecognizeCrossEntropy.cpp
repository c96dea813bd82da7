// Finds softmax, its logarithm, and the choice of each row's label from that.

#include "Recognize/Layout.h"
#include "Recognize/Rows.h"

#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_RECOGNIZECROSSENTROPYPASS
#define GEN_PASS_DEF_RECOGNIZECROSSENTROPYPASS
#include "Recognize/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

//===----------------------------------------------------------------------===//
// Softmax
//===----------------------------------------------------------------------===//

/// Whether `value` repeats elements of `x` along `axis`. That is how a maximum
/// is taken whose gradient goes to only one of several equal elements.
static bool repeatsElements(Value value, Value x, int64_t axis) {
  auto spread = value.getDefiningOp<BroadcastOp>();
  if (!spread || llvm::is_contained(spread.getAxes(), axis))
    return false;
  auto choice =
      skipReshapesAndCasts(spread.getInput()).getDefiningOp<GatherOp>();
  return choice && choice.getInput() == x;
}

/// Looks through x - max(x), which a softmax along `axis` does not notice.
static Value skipShift(Value value, int64_t axis) {
  auto op = value.getDefiningOp<SubOp>();
  if (!op)
    return value;
  ReduceOp max = matchSpreadReduction(op.getRhs(), Reduction::Max);
  bool isShift =
      max ? max.getInput() == op.getLhs() && max.getAxes() == ArrayRef(axis)
          : repeatsElements(op.getRhs(), op.getLhs(), axis);
  return isShift ? op.getLhs() : value;
}

/// The reduction in log_sum_exp(input) or log(sum(exp(input))), along one axis.
static ReduceOp matchLogSumExp(Value value, Value input) {
  value = skipReshapesAndCasts(value);
  auto log = value.getDefiningOp<LogOp>();
  auto reduce = (log ? skipReshapesAndCasts(log.getInput()) : value)
                    .getDefiningOp<ReduceOp>();
  if (!reduce || reduce.getAxes().size() != 1 ||
      reduce.getKind() != (log ? Reduction::Sum : Reduction::LogSumExp))
    return {};
  if (!log)
    return reduce.getInput() == input ? reduce : nullptr;
  auto exp = reduce.getInput().getDefiningOp<ExpOp>();
  return exp && exp.getInput() == input ? reduce : nullptr;
}

static Value recognizeSoftmax(Operation *op) {
  auto build = [&](Value input, int64_t axis, bool log) -> Value {
    return GraphBuilder(op).make<SoftmaxOp>(skipShift(input, axis), axis, log);
  };
  if (auto softmax = dyn_cast<SoftmaxOp>(op)) {
    Value input = softmax.getInput();
    if (skipShift(input, softmax.getAxis()) != input)
      return build(input, softmax.getAxis(), softmax.getLog());
  } else if (auto log = dyn_cast<LogOp>(op)) {
    auto inner = log.getInput().getDefiningOp<SoftmaxOp>();
    if (inner && !inner.getLog())
      return build(inner.getInput(), inner.getAxis(), /*log=*/true);
  } else if (auto div = dyn_cast<DivOp>(op)) {
    auto exp = div.getLhs().getDefiningOp<ExpOp>();
    ReduceOp sum = matchSpreadReduction(div.getRhs(), Reduction::Sum);
    if (exp && sum && sum.getInput() == exp && sum.getAxes().size() == 1)
      return build(exp.getInput(), sum.getAxes()[0], /*log=*/false);
  } else if (auto sub = dyn_cast<SubOp>(op)) {
    auto spread = sub.getRhs().getDefiningOp<BroadcastOp>();
    ReduceOp total =
        spread ? matchLogSumExp(spread.getInput(), sub.getLhs()) : nullptr;
    if (total && spreadsOverRows(spread, total))
      return build(sub.getLhs(), total.getAxes()[0], /*log=*/true);
  }
  return {};
}

//===----------------------------------------------------------------------===//
// Cross-entropy
//===----------------------------------------------------------------------===//

namespace {

/// A gather that reads one element of each row.
struct Choice {
  Placed result, labels;
};

} // namespace

/// The axis of the gather's result along which `index` counts 0, 1, 2, ...
static std::optional<int64_t> getCountedAxis(GatherOp op, Value index) {
  IndexSpace space;
  Placed placed = space.add(index);
  Placed source = space.climb(placed);
  if (!source.value.getDefiningOp<IotaOp>())
    return std::nullopt;
  auto *axis = llvm::find(placed.layout, source.layout[0]);
  if (axis == placed.layout.end())
    return std::nullopt;
  return op.getIndexAxes()[axis - placed.layout.begin()];
}

/// `input` is the input of `op`, and `classes` are the factors of a row.
static std::optional<Choice> matchChoice(IndexSpace &space, GatherOp op,
                                         const Placed &input,
                                         const FactorList &classes) {
  Choice choice = {{op, Layout(rankOf(op))}, {}};
  auto index = op.getIndices().begin();
  for (auto [factors, target] : llvm::zip(input.layout, op.getInputAxes())) {
    std::optional<int64_t> axis = target;
    if (target == -1 && space.getLeaves(factors) == space.getLeaves(classes)) {
      choice.labels.value = *index++;
      continue;
    }
    if (target == -1)
      axis = getCountedAxis(op, *index++);
    if (!axis || !choice.result.layout[*axis].empty())
      return std::nullopt;
    choice.result.layout[*axis] = factors;
  }
  if (op.getBounds() != Bounds::Check || classes.empty() ||
      !choice.labels.value || space.hasAny(choice.result, classes) ||
      !llvm::equal(space.getShape(choice.result.layout), shapeOf(op)))
    return std::nullopt;
  for (int64_t axis : op.getIndexAxes())
    choice.labels.layout.push_back(choice.result.layout[axis]);
  return choice;
}

/// Which elements of `loss` are thrown away by their only user, in `rows`.
static Array findIgnoredRows(GraphBuilder &b, IndexSpace &space, Placed loss,
                             const Layout &rows) {
  while (Operation *user = getOnlyUser(loss.value)) {
    if (user->getBlock() != b.getInsertionBlock())
      break;
    auto get = [&](Value condition, bool ignores) {
      Array arranged = space.arrange(b, {condition, loss.layout}, rows);
      return ignores ? arranged : ~arranged;
    };
    // The loss is built where the condition is known.
    b.setInsertionPoint(user);
    if (auto where = dyn_cast<WhereOp>(user))
      return get(where.getCondition(), where.getOnFalse() == loss.value);
    if (isa<MulOp>(user)) {
      auto cast = getOtherOperand(user, loss.value).getDefiningOp<CastOp>();
      if (cast && cast.getInput().getType().isBool())
        return get(cast.getInput(), /*ignores=*/false);
    }
    std::optional<Placed> moved = space.stepDown(loss, user);
    if (!moved && !isa<NegOp, MulOp>(user))
      break;
    loss = moved.value_or(Placed{user->getResult(0), loss.layout});
  }
  return {};
}

/// Moves the only user of `value`, its only user and so on down to the
/// builder's insertion point, until they are there.
static void sinkUsers(GraphBuilder &b, Value value) {
  Operation *end = &*b.getInsertionPoint();
  for (Operation *user = getOnlyUser(value); user && user != end;
       user = getOnlyUser(user->getResult(0)))
    user->moveBefore(end);
}

/// Puts the loss of `logits`, or its negative, in the place of `replaced`.
static void replaceWithLoss(IndexSpace &space, const Placed &logits,
                            int64_t axis, const Choice &choice, Value replaced,
                            bool negated) {
  constexpr int64_t ignoreIndex = -100;
  Layout rows = logits.layout;
  rows.erase(rows.begin() + axis);
  Layout classesLast = rows;
  classesLast.push_back(logits.layout[axis]);

  GraphBuilder b(replaced.getDefiningOp());
  Array ignored;
  if (auto placed = space.regroup(choice.result.layout, replaced))
    ignored = findIgnoredRows(b, space, *placed, rows);
  if (!ignored)
    b.setInsertionPoint(replaced.getDefiningOp());

  // A gather counts a negative index from the end.
  Array labels = space.arrange(b, choice.labels, rows);
  Array isNegative = less(labels, 0);
  Array wrapped = labels + b.extent(shapeOf(logits.value)[axis]);
  labels = where(isNegative, max(wrapped, -1), labels);
  if (ignored)
    labels = where(ignored, ignoreIndex, labels);
  Array loss =
      b.crossEntropy(space.arrange(b, logits, classesLast), labels,
                     ignored ? std::optional(ignoreIndex) : std::nullopt);
  loss = space.arrange(b, {loss, rows}, choice.result.layout);
  loss = b.reshape(b.cast(negated ? -loss : loss, elementTypeOf(replaced)),
                   shapeOf(replaced));
  if (ignored)
    sinkUsers(b, replaced);
  replaced.replaceAllUsesWith(loss);
}

/// log_softmax(x)[labels]
static void recognizeChosenLogProbability(SoftmaxOp softmax) {
  IndexSpace space;
  Placed logits = space.add(softmax.getInput());
  std::optional<Placed> moved = Placed{softmax, logits.layout};
  while (Operation *user = moved ? getOnlyUser(moved->value) : nullptr) {
    if (auto gather = dyn_cast<GatherOp>(user)) {
      if (auto choice = matchChoice(space, gather, *moved,
                                    logits.layout[softmax.getAxis()]))
        replaceWithLoss(space, logits, softmax.getAxis(), *choice, gather,
                        /*negated=*/true);
      return;
    }
    moved = space.stepDown(*moved, user);
  }
}

/// log_sum_exp(x) - x[labels], or its negative.
static void recognizeDifference(SubOp op) {
  for (bool negated : {false, true}) {
    Value chosen = op->getOperand(negated ? 0 : 1);
    auto gather = skipReshapesAndCasts(chosen).getDefiningOp<GatherOp>();
    ReduceOp total =
        gather ? matchLogSumExp(getOtherOperand(op, chosen), gather.getInput())
               : nullptr;
    if (!total)
      continue;
    IndexSpace space;
    Placed logits = space.add(gather.getInput());
    int64_t axis = total.getAxes()[0];
    auto choice = matchChoice(space, gather, logits, logits.layout[axis]);
    if (choice && llvm::is_sorted(space.getLeaves(choice->result.layout)))
      return replaceWithLoss(space, logits, axis, *choice, op, negated);
  }
}

namespace {
struct RecognizeCrossEntropy
    : headwater::impl::RecognizeCrossEntropyPassBase<RecognizeCrossEntropy> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (Value softmax = recognizeSoftmax(op))
        op->getResult(0).replaceAllUsesWith(softmax);
    });
    eraseDeadOps(getOperation());
    for (SoftmaxOp softmax : collect<SoftmaxOp>(getOperation()))
      if (softmax.getLog())
        recognizeChosenLogProbability(softmax);
    for (SubOp op : collect<SubOp>(getOperation()))
      recognizeDifference(op);
    eraseDeadOps(getOperation());
  }
};
} // namespace
