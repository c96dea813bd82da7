// Elements of a concat whose pieces are cut from one array, as those of a roll
// or of merged patches are. Choosing the position takes no branch, and the
// array's element is computed once for all pieces.

#include "Elements.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

bool codegen::isRoll(ConcatOp op) {
  auto first = op.getInputs().front().getDefiningOp<SliceOp>();
  return first &&
         llvm::all_of(first.getSteps(),
                      [](int64_t step) { return step > 0; }) &&
         llvm::all_of(op.getInputs(), [&](Value piece) {
           auto slice = piece.getDefiningOp<SliceOp>();
           return slice && slice.getInput() == first.getInput() &&
                  slice.getSteps() == first.getSteps();
         });
}

/// A power of two that divides `index` and all of `extents`.
static unsigned getCommonAlignment(const Index &index,
                                   ArrayRef<Extent> extents) {
  unsigned alignment = index.getAlignment();
  for (Extent extent : extents)
    alignment = std::min(alignment, Index{extent}.getAlignment());
  return alignment;
}

Reg Elements::computeAsRoll(ConcatOp op, const Index &position,
                            const Index &coordinate) {
  auto slices = llvm::map_to_vector(op.getInputs(), [](Value piece) {
    return piece.getDefiningOp<SliceOp>();
  });
  Value array = slices.front().getInput();
  ArrayRef<int64_t> steps = slices.front().getSteps();
  int64_t joined = op.getAxis();
  Shape strides = getStrides(shapeOf(array)), keptStrides;
  for (auto [stride, step] : llvm::zip_equal(strides, steps))
    keptStrides.push_back(stride * step);
  keptStrides[joined] = 0;
  std::optional<Index> source =
      indices.remap(position, shapeOf(op), keptStrides);
  if (!source)
    return {};

  Shape places = {0};
  for (SliceOp slice : llvm::drop_end(slices))
    places.push_back(places.back() + shapeOf(slice)[joined]);
  // `base` plus the piece's shift, which comes to at most `most`.
  auto shift = [&](const Index &base, ArrayRef<Extent> shifts, Extent most) {
    if (llvm::all_equal(shifts))
      return indices.add(base, {shifts.front()});
    unsigned unit = getCommonAlignment(base, shifts);
    Index units;
    b.hoistTo(indices.getBlock(coordinate), [&] {
      Reg at = indices.emit(coordinate), chosen = b.get(shifts.front());
      for (size_t i = 1; i < shifts.size(); ++i)
        chosen = where(at < b.get(places[i]), chosen, b.get(shifts[i]));
      Reg sum = quotient(indices.emit(base) + chosen, b.get(unit));
      units = indices.define(sum, floorDiv(most, unit) + 1);
      return sum;
    });
    return units * unit;
  };

  for (int64_t axis : llvm::seq(rankOf(op))) {
    Shape starts = llvm::map_to_vector(
        slices, [&](SliceOp slice) { return slice.getStarts()[axis]; });
    Index along;
    if (axis == joined) {
      for (auto [start, place] : llvm::zip_equal(starts, places))
        start -= place * steps[axis];
      Index lanes = Index::getLanes(coordinate.lanes) * steps[axis];
      along = indices.add(lanes,
                          shift(coordinate.getFirstLane() * steps[axis], starts,
                                shapeOf(array)[axis] - 1 - lanes.getMaximum()));
    } else {
      Extent last = starts.front();
      for (Extent start : starts)
        last = max(last, start);
      along = shift({}, starts, last);
    }
    source = indices.add(*source, along * strides[axis]);
  }
  return get(array, *source);
}
