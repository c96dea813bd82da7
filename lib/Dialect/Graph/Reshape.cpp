#include "headwater/Dialect/Graph/Reshape.h"

using namespace mlir;
using namespace headwater::graph;

Axes headwater::graph::getWideAxes(ArrayRef<Extent> shape) {
  Axes axes;
  for (auto [axis, extent] : llvm::enumerate(shape))
    if (extent != 1)
      axes.push_back(static_cast<int64_t>(axis));
  return axes;
}

SmallVector<ReshapeGroup>
headwater::graph::getReshapeGroups(ArrayRef<Extent> from, ArrayRef<Extent> to) {
  Axes fromAxes = getWideAxes(from), toAxes = getWideAxes(to);
  ArrayRef<int64_t> left = fromAxes, right = toAxes;
  SmallVector<ReshapeGroup> groups;
  auto takeShortestEqualPrefixes = [&] {
    for (size_t i = 1; i <= left.size(); ++i) {
      Extent count = product(select(from, left.take_front(i)));
      for (size_t j = 1; j <= right.size() && count != 0; ++j) {
        if (count != product(select(to, right.take_front(j))))
          continue;
        groups.push_back({Axes(left.take_front(i)), Axes(right.take_front(j))});
        left = left.drop_front(i);
        right = right.drop_front(j);
        return true;
      }
    }
    return false;
  };
  while (takeShortestEqualPrefixes())
    continue;
  if (!left.empty() || !right.empty())
    groups.push_back({Axes(left), Axes(right)});
  return groups;
}

mlir::Value headwater::graph::skipReshapes(mlir::Value value) {
  while (auto reshape = value.getDefiningOp<ReshapeOp>())
    value = reshape.getInput();
  return value;
}
