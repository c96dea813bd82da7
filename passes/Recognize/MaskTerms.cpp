// Takes the expression of a bias apart.

#include "Recognize/Layout.h"
#include "Recognize/Masks.h"

using namespace mlir;
using namespace headwater::graph;

/// How many ops of one expression are looked into.
static constexpr unsigned kMaxOps = 64;

/// `placed` in `layout`, but with an extent of 1 for each axis that it lacks.
static Array compact(GraphBuilder &b, IndexSpace &space, Placed placed,
                     Layout layout) {
  placed = space.climb(placed);
  for (FactorList &axis : layout)
    if (!space.hasAny(placed, axis))
      axis.clear();
  return space.arrange(b, placed, layout);
}

/// The term that is 0 where `condition == shows`, and `fill` elsewhere.
static Value getMaskTerm(GraphBuilder &b, Value condition, bool shows,
                         double fill) {
  IndexSpace space;
  Placed placed = space.add(condition);
  Array small = compact(b, space, placed, placed.layout);
  Array zeros = b.splat(0, typeOf(small).withElementType(b.getF32Type()));
  return shows ? where(small, zeros, fill) : where(small, fill, zeros);
}

/// The part of `term` that `op` takes of a sum in which it stands.
static Value sliceTerm(GraphBuilder &b, SliceOp op, Value term) {
  for (int64_t axis : llvm::seq(rankOf(term)))
    if (shapeOf(term)[axis] == shapeOf(op.getInput())[axis])
      term = b.sliceAxis(term, axis, op.getStarts()[axis], shapeOf(op)[axis],
                         op.getSteps()[axis]);
  return term;
}

static SmallVector<Value> split(GraphBuilder &b, Value sum, unsigned &budget);

/// The terms of the op that gives `value`, or none if it is not a sum.
static SmallVector<Value> splitOp(GraphBuilder &b, Value value,
                                  unsigned &budget) {
  if (Value input = getConverted(value))
    return getWidened(value) ? split(b, input, budget) : SmallVector<Value>();
  if (auto slice = value.getDefiningOp<SliceOp>()) {
    SmallVector<Value> terms = split(b, slice.getInput(), budget);
    for (Value &term : terms)
      term = sliceTerm(b, slice, term);
    return terms;
  }
  // A constant addend is part of a mask's spelling, as in mask * 1e4 - 1e4.
  if (auto add = value.getDefiningOp<AddOp>(); add && !getSplat(add.getRhs())) {
    SmallVector<Value> terms = split(b, add.getLhs(), budget);
    terms.append(split(b, add.getRhs(), budget));
    return terms;
  }
  if (auto where = value.getDefiningOp<WhereOp>()) {
    for (bool shows : {true, false}) {
      Value shown = shows ? where.getOnTrue() : where.getOnFalse();
      auto fill = getSplat(shows ? where.getOnFalse() : where.getOnTrue());
      // Only a fill this low still hides once the other terms are added to it.
      if (!fill || !(*fill <= kHidden * 1e4) || getSplat(shown))
        continue;
      SmallVector<Value> terms = split(b, shown, budget);
      terms.push_back(getMaskTerm(b, where.getCondition(), shows, *fill));
      return terms;
    }
  }
  return {};
}

/// Terms of the rank of `sum`, which broadcast to its shape.
static SmallVector<Value> split(GraphBuilder &b, Value sum, unsigned &budget) {
  IndexSpace space;
  Placed whole = space.add(sum);
  Placed source = space.climb(whole);
  SmallVector<Value> terms;
  if (getSplat(source.value) == 0)
    return {};
  if (budget > 0)
    terms = splitOp(b, source.value, --budget);
  if (terms.empty())
    terms.push_back(source.value);
  for (Value &term : terms) {
    Placed placed = {term, source.layout};
    for (auto [axis, extent] : llvm::zip_equal(placed.layout, shapeOf(term)))
      if (extent == 1)
        axis.clear();
    term = compact(b, space, placed, whole.layout);
  }
  return terms;
}

SmallVector<Value> headwater::graph::getScoreTerms(GraphBuilder &b,
                                                   AttentionOp op) {
  SmallVector<Value> terms;
  if (unsigned budget = kMaxOps; op.getBias())
    terms = split(b, op.getBias(), budget);
  if (op.getMask())
    terms.push_back(
        getMaskTerm(b, op.getMask(), /*shows=*/true, *op.getMaskValue()));
  for (Value &term : terms)
    term = b.cast(term, b.getF32Type());
  return terms;
}

namespace {

/// Proves that a term is a function of one inequality in key - query.
class OrderProof {
public:
  /// With `onlyQueries`, it may also depend on what is the same for all
  /// queries.
  OrderProof(Value term, bool onlyQueries)
      : root(space.add(term)), onlyQueries(onlyQueries) {}

  bool holds() { return isFunctionOfInequality(root); }

private:
  /// The coefficients of the query and of the key in an affine form.
  struct Slopes {
    int query = 0, key = 0;
  };

  bool isFunctionOfInequality(Placed placed) {
    placed = space.climb(placed);
    Operation *op = placed.value.getDefiningOp();
    if (getSplat(placed.value) ||
        (onlyQueries && !space.hasAny(placed, root.layout[kQuery])))
      return true;
    if (!op || !op->hasTrait<Pointwise>() || ++visited > kMaxOps)
      return false;
    if (isa<LessOp, LessOrEqualOp>(op)) {
      Slopes slopes;
      return ++inequalities == 1 && addOperands(placed, 1, -1, slopes) &&
             slopes.query == -slopes.key;
    }
    return llvm::all_of(op->getOperands(), [&](Value operand) {
      return isFunctionOfInequality({operand, placed.layout});
    });
  }

  bool addOperands(const Placed &placed, int lhsSign, int rhsSign,
                   Slopes &slopes) {
    Operation *op = placed.value.getDefiningOp();
    return add({op->getOperand(0), placed.layout}, lhsSign, slopes) &&
           add({op->getOperand(1), placed.layout}, rhsSign, slopes);
  }

  bool add(Placed placed, int sign, Slopes &slopes) {
    placed = space.climb(placed);
    Operation *op = placed.value.getDefiningOp();
    if (getSplat(placed.value))
      return true;
    if (!op || ++visited > kMaxOps)
      return false;
    if (isa<AddOp, SubOp>(op))
      return addOperands(placed, sign, isa<AddOp>(op) ? sign : -sign, slopes);
    bool isQuery = placed.layout == Layout{root.layout[kQuery]};
    (isQuery ? slopes.query : slopes.key) += sign;
    return isa<IotaOp>(op) &&
           (isQuery || placed.layout == Layout{root.layout[kKey]});
  }

  IndexSpace space;
  Placed root;
  bool onlyQueries;
  unsigned visited = 0, inequalities = 0;
};

} // namespace

bool headwater::graph::dependsOnlyOnOrder(Value term) {
  return OrderProof(term, /*onlyQueries=*/false).holds();
}

bool headwater::graph::dependsOnQueryOnlyByOrder(Value term) {
  return OrderProof(term, /*onlyQueries=*/true).holds();
}
