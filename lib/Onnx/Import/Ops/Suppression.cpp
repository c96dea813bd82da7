// NonMaxSuppression, in every image and class at once.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// Each array is [image, class, box].
class Boxes {
public:
  explicit Boxes(Node &n);

  // Both give the numbers of the chosen boxes, best first, and then -1s.

  /// Each trip picks the best box that is left.
  Array pickInTurn(int64_t count) const;
  /// Each round keeps the boxes that no better one, of those kept by the round
  /// before, overlaps. This settles after as many rounds as the longest chain
  /// of boxes that each decide the next one's fate.
  Array settleInRounds() const;

private:
  using View = function_ref<Array(Array)>;
  /// Whether the boxes that two views show overlap too much.
  Array clash(View one, View other) const;

  Node &n;
  GraphBuilder &b;
  Array scores, lows[2], highs[2], area, maxOverlap, isCandidate;
};
} // namespace

Boxes::Boxes(Node &n) : n(n), b(n.b), scores(n.input(1, 3)) {
  ShapeRef shape = shapeOf(scores);
  Array boxes = n.conform(n.floats(0), {shape[0], shape[2], 4}, "the boxes");
  for (int64_t axis : {0, 1}) {
    Array first = b.unreduce(pick(boxes, 2, axis), shape, 1);
    Array second = b.unreduce(pick(boxes, 2, axis + 2), shape, 1);
    bool isCentered = n.getFlag("center_point_box");
    lows[axis] = isCentered ? first - second / 2 : min(first, second);
    highs[axis] = isCentered ? first + second / 2 : max(first, second);
  }
  area = (highs[0] - lows[0]) * (highs[1] - lows[1]);
  maxOverlap = n.has(3) ? n.scalar(3) : b.scalar(0, elementTypeOf(area));
  isCandidate = n.has(4) ? less(n.scalar(4), scores) : ~isNaN(scores);
}

Array Boxes::clash(View one, View other) const {
  auto overlap = [&](int64_t axis) {
    return max(min(one(highs[axis]), other(highs[axis])) -
                   max(one(lows[axis]), other(lows[axis])),
               0);
  };
  Array common = overlap(0) * overlap(1);
  return less(maxOverlap, common / (one(area) + other(area) - common));
}

Array Boxes::pickInTurn(int64_t count) const {
  ShapeRef shape = shapeOf(scores);
  Array isLeft = isCandidate;
  Array ranking = max(scores, std::numeric_limits<float>::lowest());
  SmallVector<Array> picks;
  for (int64_t trip = 0; trip < count; ++trip) {
    Array best = findExtreme(where(isLeft, ranking, -INFINITY), 2,
                             Reduction::Max, /*last=*/false);
    picks.push_back(where(b.reduce(Reduction::Max, isLeft, 2), best, -1));
    best = b.unreduce(best, shape, 2);
    isLeft = isLeft & ~equal(b.iota(shape, 2), best) &
             ~clash(std::identity(),
                    [&](Array values) { return b.takeAlong(values, best, 2); });
  }
  return stack(n, picks, 2);
}

Array Boxes::settleInRounds() const {
  constexpr int64_t rounds = 64;
  Shape pairs(shapeOf(scores));
  pairs.push_back(pairs.back());
  auto own = [&](Array values) { return b.unreduce(values, pairs, 3); };
  auto rival = [&](Array values) { return b.unreduce(values, pairs, 2); };
  Array numbers = b.iota(shapeOf(scores), 2);
  Array isBeaten =
      less(own(scores), rival(scores)) |
      (equal(own(scores), rival(scores)) & less(rival(numbers), own(numbers)));
  Array yields = isBeaten & clash(own, rival);

  Array isKept = isCandidate, wasKept;
  for (int64_t round = 0; round < rounds; ++round)
    wasKept = std::exchange(
        isKept,
        isCandidate & ~b.reduce(Reduction::Max, yields & rival(isKept), 3));
  n.equate(
      n.readExtent(b.sumAll(castLike(~equal(isKept, wasKept), numbers))), 0,
      llvm::formatv("the count of boxes that {0} rounds leave open", rounds)
          .str());

  Array places = b.sum(castLike(isBeaten & rival(isKept), numbers), 3);
  return b.scatter(b.splatLike(-1, numbers), numbers, where(isKept, places, -1),
                   {0, 1, -1}, {0, 1, 2}, Combiner::Assign, Bounds::Skip);
}

/// The trips that `pickInTurn` needs, if they are known and few enough.
static std::optional<int64_t> countTrips(Node &n, Array limit) {
  std::optional<Shape> known = n.evaluate(limit);
  if (!known)
    return std::nullopt;
  Extent trips = max(min(known->front(), shapeOf(n.input(1, 3))[2]), 1);
  if (n.getExampleValue(trips).value_or(INT64_MAX) > kMaxTrips)
    return std::nullopt;
  return getTripCount(n, trips);
}

static Array importNonMaxSuppression(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Boxes boxes(n);
  Array limit = n.has(2) ? b.cast(n.scalar(2), b.getI64Type()) : b.extent(0);
  std::optional<int64_t> trips = countTrips(n, limit);
  // An exported graph could not check that the rounds have settled.
  if (!trips && !n.mustUnroll())
    unsupported("the count of its boxes is large, or not known before it runs");
  Array box = trips ? boxes.pickInTurn(*trips) : boxes.settleInRounds();
  ShapeRef shape = shapeOf(box);
  box = where(less(b.iota(shape, 2), limit), box, -1);
  Array rows = stack(n, {b.iota(shape, 0), b.iota(shape, 1), box}, 3);
  rows = b.reshape(rows, {typeOf(box).getNumElements(), 3});
  return b.take(rows, findTrue(n, lessOrEqual(0, pick(rows, 1, 2))), 0);
}

void onnx_import::addSuppressionRules(RuleTable &table) {
  table.add("NonMaxSuppression", importNonMaxSuppression)
      .flat()
      .note("Unless at most 4,096 boxes are known to be picked, compares all "
            "pairs, and refuses chains of more than 64 overlaps");
}
