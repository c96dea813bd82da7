// Finds attention around a softmax between two products.

#include "Recognize/Layout.h"
#include "Recognize/LibraryAttention.h"
#include "Recognize/MatchSinks.h"
#include "Recognize/Matching.h"

#include "mlir/Pass/Pass.h"

#include <cmath>

namespace headwater {
#define GEN_PASS_DECL_RECOGNIZEATTENTIONPASS
#define GEN_PASS_DEF_RECOGNIZEATTENTIONPASS
#include "Recognize/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// No score changes a sum with a number of this size.
static constexpr double kAbsorbing = 1e30;

static Type getWider(Type lhs, Type rhs) {
  if (lhs.getIntOrFloatBitWidth() == rhs.getIntOrFloatBitWidth() && lhs != rhs)
    return Float32Type::get(lhs.getContext());
  return lhs.getIntOrFloatBitWidth() < rhs.getIntOrFloatBitWidth() ? rhs : lhs;
}

/// Matches the two users of `p` in where(is_nan(p), 0, p).
static WhereOp matchNaNToZero(Value p) {
  if (!p.hasNUses(2))
    return {};
  for (Operation *user : p.getUsers()) {
    auto where = dyn_cast<WhereOp>(user);
    if (!where || where.getOnFalse() != p || getSplat(where.getOnTrue()) != 0)
      continue;
    auto test = where.getCondition().getDefiningOp<IsNaNOp>();
    if (test && test.getInput() == p && test->hasOneUse())
      return where;
  }
  return {};
}

namespace {

/// scores += term * factor
struct Addend {
  Placed term;
  double factor;
  /// How many of the masks apply before it.
  size_t masksBefore;
};

/// scores *= term, or scores /= term, where the term is the same for all keys.
struct Temperature {
  Placed term;
  bool divides;
};

/// scores = (condition == shows) ? scores : maskValue
struct Mask {
  Placed condition;
  bool shows;
};

/// What happens between the first product and the softmax.
struct Scores {
  Placed product;
  double scale = 1;
  SmallVector<Temperature, 1> temperatures = {};
  SmallVector<Addend, 2> addends = {};
  SmallVector<Mask, 2> masks = {};
  double maskValue = 0;
  /// The scores end as max(scores, floor), which only the addends can reach.
  std::optional<double> floor = std::nullopt;

  void multiply(double factor) {
    scale *= factor;
    maskValue *= factor;
    for (Addend &addend : addends)
      addend.factor *= factor;
  }
};

class Matcher {
public:
  Matcher(SoftmaxOp softmax, bool inFloat16)
      : softmax(softmax), inFloat16(inFloat16), weights(matchSinks(softmax)),
        logits(space.add(weights.scores)),
        keys(logits.layout[softmax.getAxis()]) {}

  bool match() {
    unsigned budget = kMaxScoreOps;
    std::optional<Scores> found = matchScores(logits, budget);
    if (!found)
      return false;
    scores = std::move(*found);
    if (!matchQueryAndKey())
      return false;
    // A temperature could take the queries out of float16's range.
    if (!scores.temperatures.empty() &&
        (inFloat16 || elementTypeOf(query.value).isF16()))
      return false;
    return matchValue() && assignRoles() && placeSinks();
  }

  void rewrite();

private:
  static constexpr unsigned kMaxScoreOps = 64;

  std::optional<Scores> matchScores(const Placed &placed, unsigned &budget);
  std::optional<Scores> matchUnfloored(const Placed &placed, unsigned &budget) {
    std::optional<Scores> found = matchScores(placed, budget);
    return found && found->floor ? std::nullopt : found;
  }
  std::optional<Scores> matchFloor(MaxOp op, const Layout &layout,
                                   unsigned &budget);
  std::optional<Scores> matchTemperature(Operation *op, const Layout &layout,
                                         unsigned &budget);
  std::optional<Scores> matchSum(Operation *op, const Layout &layout,
                                 unsigned &budget);
  std::optional<Scores> matchMasking(WhereOp op, const Layout &layout,
                                     unsigned &budget);
  bool matchQueryAndKey();
  bool matchValue();
  Placed climbOperand(Placed placed, bool takesScale);
  bool assignRoles();
  bool placeSinks();
  Array buildQuery(GraphBuilder &b);
  std::pair<Value, Value> buildBiasAndMask(GraphBuilder &b);

  bool isShared(ArrayRef<unsigned> factors) const {
    return space.hasAny(key, factors) || space.hasAny(value, factors);
  }

  IndexSpace space;
  SoftmaxOp softmax;
  bool inFloat16;
  SoftmaxOfKeys weights;
  Placed logits;
  /// The roles of the factors.
  FactorList keys, queries, batch, heads, keyHeads, elements, valueElements;

  Scores scores;
  Placed query, key, value, keep, sinks, result;
  double dropoutRatio = 0;
  bool zeroEmptyRows = false;
};

} // namespace

//===----------------------------------------------------------------------===//
// From the softmax up
//===----------------------------------------------------------------------===//

std::optional<Scores> Matcher::matchScores(const Placed &placed,
                                           unsigned &budget) {
  Operation *op = placed.value.getDefiningOp();
  if (!op || !op->hasOneUse() || budget == 0)
    return std::nullopt;
  --budget;
  if (isa<MatMulOp>(op))
    return Scores{placed};
  if (isa<AddOp, SubOp>(op))
    return matchSum(op, placed.layout, budget);
  if (auto where = dyn_cast<WhereOp>(op))
    return matchMasking(where, placed.layout, budget);
  if (auto max = dyn_cast<MaxOp>(op))
    return matchFloor(max, placed.layout, budget);
  if (Value input = getConverted(placed.value))
    return matchScores({input, placed.layout}, budget);
  if (std::optional<Scaled> scaled = matchScaled(placed.value)) {
    auto found = matchUnfloored({scaled->input, placed.layout}, budget);
    if (found)
      found->multiply(scaled->factor);
    return found;
  }
  if (isa<MulOp, DivOp>(op))
    return matchTemperature(op, placed.layout, budget);
  if (isa<TransposeOp>(op) || getReshaped(placed.value))
    if (std::optional<Placed> input = space.stepUp(placed))
      return matchScores(*input, budget);
  return std::nullopt;
}

/// Two added masks may overflow, and some models raise their sum again.
std::optional<Scores> Matcher::matchFloor(MaxOp op, const Layout &layout,
                                          unsigned &budget) {
  std::optional<double> floor = getSplat(op.getRhs());
  if (!floor || !(*floor <= -kAbsorbing))
    return std::nullopt;
  auto found = matchUnfloored({op.getLhs(), layout}, budget);
  if (!found || !found->masks.empty())
    return std::nullopt;
  found->floor = floor;
  return found;
}

/// It will scale the queries, so no bias or mask may come before it.
std::optional<Scores> Matcher::matchTemperature(Operation *op,
                                                const Layout &layout,
                                                unsigned &budget) {
  bool divides = isa<DivOp>(op);
  for (unsigned side = 0; side < (divides ? 1 : 2); ++side) {
    Placed term = space.climb({op->getOperand(1 - side), layout});
    if (space.hasAny(term, keys))
      continue;
    auto found = matchUnfloored({op->getOperand(side), layout}, budget);
    if (!found || !found->addends.empty() || !found->masks.empty())
      return std::nullopt;
    found->temperatures.push_back({term, divides});
    return found;
  }
  return std::nullopt;
}

std::optional<Scores> Matcher::matchSum(Operation *op, const Layout &layout,
                                        unsigned &budget) {
  std::optional<Scores> best;
  for (unsigned side : {0, 1}) {
    auto found = matchUnfloored({op->getOperand(side), layout}, budget);
    // A masked score must stay one constant, or else absorb what is added.
    if (!found ||
        (!found->masks.empty() && std::abs(found->maskValue) < kAbsorbing))
      continue;
    if (isa<SubOp>(op) && side == 1)
      found->multiply(-1);
    found->addends.push_back({space.climb({op->getOperand(1 - side), layout}),
                              isa<SubOp>(op) && side == 0 ? -1.0 : 1.0,
                              found->masks.size()});
    // Beside a plain product, one with a temperature is a gated bias.
    if (found->temperatures.empty())
      return found;
    if (!best)
      best = std::move(found);
  }
  return best;
}

std::optional<Scores> Matcher::matchMasking(WhereOp op, const Layout &layout,
                                            unsigned &budget) {
  bool shows = getSplat(op.getOnFalse()).has_value();
  std::optional<double> fill =
      getSplat(shows ? op.getOnFalse() : op.getOnTrue());
  if (!fill)
    return std::nullopt;
  auto found = matchUnfloored(
      {shows ? op.getOnTrue() : op.getOnFalse(), layout}, budget);
  if (!found || (!found->masks.empty() && found->maskValue != *fill))
    return std::nullopt;
  found->maskValue = *fill;
  found->masks.push_back({space.climb({op.getCondition(), layout}), shows});
  return found;
}

/// Goes back to before an operand was moved, repeated, widened or scaled.
Placed Matcher::climbOperand(Placed placed, bool takesScale) {
  for (;;) {
    placed = space.climb(placed);
    std::optional<Scaled> scaled = matchScaled(placed.value);
    if (scaled && takesScale) {
      scores.scale *= scaled->factor;
      placed.value = scaled->input;
    } else if (Value narrow = getWidened(placed.value)) {
      placed.value = narrow;
    } else {
      return placed;
    }
  }
}

static Placed placeOperand(Value operand, ArrayRef<int64_t> labels,
                           const Layout &byLabel) {
  return {operand, llvm::map_to_vector<4>(
                       labels, [&](int64_t label) { return byLabel[label]; })};
}

bool Matcher::matchQueryAndKey() {
  auto op = scores.product.value.getDefiningOp<MatMulOp>();
  Layout byLabel = scores.product.layout;
  for (Shape extents = op.getLabelExtents();
       Extent extent : llvm::drop_begin(extents, byLabel.size())) {
    byLabel.push_back(space.addAxis(extent));
    elements.append(byLabel.back());
  }
  query = placeOperand(op.getLhs(), op.getLhsAxes(), byLabel);
  key = placeOperand(op.getRhs(), op.getRhsAxes(), byLabel);
  if (space.hasAny(query, keys))
    std::swap(query, key);
  if (keys.empty() || space.hasAny(query, keys))
    return false;
  query = climbOperand(query, /*takesScale=*/true);
  key = climbOperand(key, /*takesScale=*/true);
  return true;
}

//===----------------------------------------------------------------------===//
// From the softmax down
//===----------------------------------------------------------------------===//

bool Matcher::matchValue() {
  Placed p = {weights.probabilities, logits.layout};
  MatMulOp op;
  while (!op) {
    Operation *user = getOnlyUser(p.value);
    if (WhereOp cleaned = matchNaNToZero(p.value)) {
      zeroEmptyRows = true;
      p.value = cleaned;
    } else if (!user || user->getNumResults() != 1) {
      return false;
    } else if (auto dropout = dyn_cast<DropoutOp>(user);
               dropout && !keep.value) {
      keep = space.climb({dropout.getKeep(), p.layout});
      dropoutRatio = dropout.getRatio();
      p.value = dropout;
    } else if (getConverted(user->getResult(0))) {
      p.value = user->getResult(0);
    } else if (std::optional<Placed> moved = space.stepDown(p, user)) {
      p = *moved;
    } else if (op = dyn_cast<MatMulOp>(user); !op) {
      return false;
    }
  }

  ArrayRef<int64_t> own = op.getLhsAxes(), other = op.getRhsAxes();
  if (p.value != op.getLhs())
    std::swap(own, other);
  Shape extents = op.getLabelExtents();
  Layout byLabel(extents.size());
  for (auto [label, axis] : llvm::zip_equal(own, p.layout))
    byLabel[label] = axis;
  for (int64_t label : other) {
    if (!llvm::is_contained(own, label)) {
      byLabel[label] = space.addAxis(extents[label]);
      valueElements.append(byLabel[label]);
    }
  }
  Layout summed(llvm::drop_begin(byLabel, rankOf(op)));
  if (!std::ranges::is_permutation(space.getLeaves(summed),
                                   space.getLeaves(keys)))
    return false;
  result = placeOperand(op, getAxes(rankOf(op)), byLabel);
  value =
      climbOperand(placeOperand(getOtherOperand(op, p.value), other, byLabel),
                   /*takesScale=*/false);
  return true;
}

//===----------------------------------------------------------------------===//
// Batch, heads and queries
//===----------------------------------------------------------------------===//

// Any assignment is exact in which keys and values lack the queries, and their
// heads are the major ones. This one follows custom, so that masks fit.
bool Matcher::assignRoles() {
  Layout rows = logits.layout;
  rows.erase(rows.begin() + softmax.getAxis());
  FactorList leaves = space.getLeaves(rows);
  auto isFixed = [&](unsigned leaf) {
    return space.getExtent(leaf).isConstant();
  };

  for (unsigned leaf : leaves)
    if (leaf != leaves.front() && !isFixed(leaf) && !isShared(leaf))
      queries.push_back(leaf);
  for (const FactorList &axis : llvm::reverse(rows))
    if (queries.empty() && !isShared(axis))
      queries = space.getLeaves(axis);

  // Where batch and heads share an axis, the batch is its major factor.
  FactorList leading = rows.empty() ? FactorList() : space.getLeaves(rows[0]);
  if (rows.size() < 3 && !leading.empty())
    leading.truncate(1);
  FactorList members;
  for (unsigned leaf : leaves) {
    if (llvm::is_contained(queries, leaf))
      continue;
    if (!isFixed(leaf) || llvm::is_contained(leading, leaf))
      batch.push_back(leaf);
    else
      (isShared(leaf) ? keyHeads : members).push_back(leaf);
  }
  heads = keyHeads;
  heads.append(members);

  // Keys that the whole batch shares are better served by one plain product.
  return llvm::all_of(batch, [&](unsigned leaf) { return isShared(leaf); });
}

/// Any sinks must differ only between heads.
bool Matcher::placeSinks() {
  if (!weights.sinks)
    return true;
  sinks = {weights.sinks, logits.layout};
  sinks.layout[softmax.getAxis()].clear();
  sinks = space.climb(sinks);
  return !space.hasAny(sinks, batch) && !space.hasAny(sinks, queries);
}

//===----------------------------------------------------------------------===//
// Rewriting
//===----------------------------------------------------------------------===//

Array Matcher::buildQuery(GraphBuilder &b) {
  const Layout layout = {batch, queries, heads, elements};
  Array scaled = space.arrange(b, query, layout);
  for (const auto &[term, divides] : scores.temperatures) {
    Type type = getWider(elementTypeOf(scaled), elementTypeOf(term.value));
    Array factor = b.cast(space.arrange(b, term, layout), type);
    scaled = b.cast(scaled, type);
    scaled = divides ? scaled / factor : scaled * factor;
  }
  return scaled;
}

std::pair<Value, Value> Matcher::buildBiasAndMask(GraphBuilder &b) {
  // A later addend that may hide too makes a masked score even lower than
  // `maskValue`. Such a score goes through the bias, where it is absorbed.
  auto lowersMasked = [](const Addend &addend) {
    return addend.masksBefore > 0 && mayHide(addend.term.value);
  };
  const Layout whole = {batch, heads, queries, keys};
  Layout layout = whole;
  Type type = elementTypeOf(softmax);
  for (size_t axis : {0, 1})
    if (llvm::none_of(scores.addends, [&](const Addend &addend) {
          return lowersMasked(addend) || space.hasAny(addend.term, whole[axis]);
        }))
      layout[axis].clear();
  for (const Addend &addend : scores.addends)
    type = getWider(type, elementTypeOf(addend.term.value));

  Array bias, mask;
  size_t applied = 0;
  auto applyMasks = [&](size_t end) {
    for (; applied < end; ++applied) {
      auto &[condition, shows] = scores.masks[applied];
      Array shown = space.arrange(b, condition, whole);
      shown = shows ? shown : ~shown;
      mask = mask ? mask & shown : shown;
    }
  };
  for (const Addend &addend : scores.addends) {
    applyMasks(addend.masksBefore);
    Array term = b.cast(space.arrange(b, addend.term, layout), type);
    if (addend.factor != 1)
      term = term * addend.factor;
    if (lowersMasked(addend)) {
      Array fill = where(mask, b.splatLike(0, term), scores.maskValue);
      bias = bias ? bias + fill : fill;
      mask = mask | ~equal(term, 0);
    }
    bias = bias ? bias + term : term;
  }
  applyMasks(scores.masks.size());
  if (bias && scores.floor)
    bias = max(bias, *scores.floor);
  return {bias, mask};
}

void Matcher::rewrite() {
  GraphBuilder b(result.value.getDefiningOp());
  b.setLoc(b.getFusedLoc(
      {scores.product.value.getLoc(), softmax.getLoc(), b.getLoc()}));
  Type type =
      getWider(getWider(elementTypeOf(query.value), elementTypeOf(key.value)),
               elementTypeOf(value.value));
  auto getOperand = [&](const Placed &placed, const Layout &layout) {
    return b.cast(space.arrange(b, placed, layout), type);
  };
  Value q = b.cast(buildQuery(b), type);
  Value k = getOperand(key, {batch, keys, keyHeads, elements});
  Value v = getOperand(value, {batch, keys, keyHeads, valueElements});
  auto [bias, mask] = buildBiasAndMask(b);
  Value kept, byHead;
  if (sinks.value)
    byHead = space.arrange(b, sinks, {heads});
  if (keep.value)
    kept = space.arrange(b, keep, {batch, heads, queries, keys});

  Layout output = {batch, queries, heads, valueElements};
  auto op = b.create<AttentionOp>(
      ArrayType::get(space.getShape(output), type),
      ArrayType::get(space.getShape({batch, heads, queries}), b.getF32Type()),
      q, k, v, bias, mask, kept, /*keyLengths=*/Value(), /*firstKeys=*/Value(),
      /*queryStarts=*/Value(),
      /*keyStarts=*/Value(), byHead, scores.scale,
      mask ? b.getF64FloatAttr(scores.maskValue) : FloatAttr(), zeroEmptyRows,
      /*causal=*/false, /*alibiSlopes=*/DenseF32ArrayAttr(), dropoutRatio,
      /*dropoutStream=*/IntegerAttr(), /*maxLengths=*/ExtentsAttr(),
      /*unpadded=*/ExtentAttr(), /*window=*/ExtentsAttr());
  Array arranged = space.arrange(b, {op.getResult(), output}, result.layout);
  result.value.replaceAllUsesWith(
      b.cast(arranged, elementTypeOf(result.value)));
}

namespace {
struct RecognizeAttention
    : headwater::impl::RecognizeAttentionPassBase<RecognizeAttention> {
  using Base::Base;

  void runOnOperation() override {
    for (SoftmaxOp softmax : collect<SoftmaxOp>(getOperation()))
      if (Matcher matcher(softmax, inFloat16);
          !softmax.getLog() && matcher.match())
        matcher.rewrite();
    eraseDeadOps(getOperation());
  }
};
} // namespace
