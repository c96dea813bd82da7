// A sort's kernel has a block for each line. A few long lines are merged
// instead, in a few rounds in which every element finds its own place.

#include "Fuse.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

namespace {
/// Keys as [line, element], and the positions that they started at.
struct Lines {
  Array keys, positions;
};
} // namespace

/// Keys that `less` orders as a sort does, with NaN above infinity.
static Array makeComparable(Array keys) {
  GraphBuilder &b = keys.getBuilder();
  if (!typeOf(keys).isFloat())
    return elementTypeOf(keys).isInteger(1) ? b.cast(keys, b.getI32Type())
                                            : keys;
  Array wide = b.cast(keys, b.getF64Type());
  return where(isNaN(wide), INFINITY,
               min(wide, std::numeric_limits<double>::max()));
}

/// Where each element belongs once every `ways` sorted runs of `run` elements
/// are one. It bisects each of those runs for the elements that precede it.
static Array findPlaces(Array keys, int64_t run, Extent ways, bool descending) {
  GraphBuilder &b = keys.getBuilder();
  Extent length = shapeOf(keys)[1];
  Shape space = {shapeOf(keys)[0], ways, length};
  Array span = b.extent(max(ways, 1) * run);
  auto findGroup = [&](Array position) { return position / span * span; };
  Array own = b.iota(space, 2), key = b.broadcast(keys, space, {0, 2});
  Array first = findGroup(own) + b.iota(space, 1) * static_cast<double>(run);
  Array last = min(first + static_cast<double>(run - 1), b.extent(length - 1));
  Array winsTies = less(last, own);

  // The last element of the run that is known to precede this one.
  Array found = first - 1;
  for (int64_t step = run; step > 0; step /= 2) {
    Array probe = min(found + static_cast<double>(step), last);
    Array low = b.gather(keys, probe, {0, -1}, {0, 1, 2}, Bounds::Skip);
    Array high = key;
    if (descending)
      std::swap(low, high);
    found = where(where(winsTies, lessOrEqual(low, high), less(low, high)),
                  probe, found);
  }
  Array isOwnRun = lessOrEqual(first, own) & ~winsTies;
  Array before = where(isOwnRun, own - first, max(found - first + 1, 0));
  return findGroup(b.iota(shapeOf(keys), 1)) + b.sum(before, 1);
}

static Lines merge(Lines lines, int64_t run, Extent ways, bool descending) {
  GraphBuilder &b = lines.keys.getBuilder();
  Array places = findPlaces(lines.keys, run, ways, descending);
  auto move = [&](Array array) {
    return b.scatter(b.splatLike(0, array), array, places, {0, -1}, {0, 1},
                     Combiner::Assign, Bounds::Skip);
  };
  return {move(lines.keys), move(lines.positions)};
}

void fuse::mergeLongLines(ArgSortOp op) {
  constexpr double shortest = 4096, mostLines = 64;
  int64_t axis = op.getAxis();
  Axes order = getAxes(rankOf(op), axis);
  Extent length = shapeOf(op)[axis],
         count = product(select(shapeOf(op), order));
  if (length.estimate() < shortest || count.estimate() > mostLines ||
      elementTypeOf(op.getInput()).isF64())
    return;

  GraphBuilder b(op);
  order.push_back(axis);
  Array given = b.transpose(op.getInput(), order);
  Lines lines = {makeComparable(b.reshape(given, {count, length})),
                 b.iota({count, length}, 1)};
  // Runs of one element need no bisection, so the first round takes many.
  constexpr int64_t firstWays = 128, laterWays = 16;
  // The last round takes all runs that are left, so a length that is not fixed
  // has a margin.
  constexpr double margin = 128;
  double longest = length.estimate() * (length.isConstant() ? 1 : margin);
  int64_t run = 1;
  for (int64_t ways = firstWays; static_cast<double>(run * ways) < longest / 2;
       ways = laterWays) {
    lines =
        merge(lines, run, min(ways, ceilDiv(length, run)), op.getDescending());
    run *= ways;
  }
  lines = merge(lines, run, ceilDiv(length, run), op.getDescending());
  replace(op, b.transpose(b.reshape(lines.positions, shapeOf(given)),
                          invertPermutationVector(order)));
}
