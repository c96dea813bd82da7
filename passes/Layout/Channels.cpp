#include "Layout/Channels.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

Axes graph::getChannelsLastOrder(int64_t rank) {
  Axes order = getAxes(rank, 1);
  order.push_back(1);
  return order;
}

Axes graph::getChannelsFirstOrder(int64_t rank) {
  Axes order = getAxes(rank - 1);
  order.insert(order.begin() + 1, rank - 1);
  return order;
}

Array graph::moveChannelsLast(GraphBuilder &b, Value value) {
  return b.transpose(value, getChannelsLastOrder(rankOf(value)));
}

Array graph::moveChannelsFirst(GraphBuilder &b, Value value) {
  return b.transpose(value, getChannelsFirstOrder(rankOf(value)));
}

std::optional<Cut> Cut::get(ArrayRef<Extent> shape, const Sections &sections) {
  if (llvm::is_contained(shape, 0))
    return std::nullopt;
  Cut cut{.shape = Shape(shape), .owners = getAxes(std::ssize(shape))};
  int64_t axis = 0;
  auto take = [&](Extent wanted) {
    for (; wanted != 1 && axis < std::ssize(cut.shape); ++axis) {
      if (std::optional<Extent> left = exactDiv(wanted, cut.shape[axis])) {
        wanted = *left;
        continue;
      }
      std::optional<Extent> minor = exactDiv(cut.shape[axis], wanted);
      if (!minor)
        return;
      cut.shape[axis] = std::exchange(wanted, 1);
      cut.shape.insert(cut.shape.begin() + axis + 1, *minor);
      cut.owners.insert(cut.owners.begin() + axis, cut.owners[axis]);
    }
  };
  take(sections.outer);
  while (axis < std::ssize(cut.shape) && cut.shape[axis] == 1)
    ++axis;
  cut.begin = axis;
  take(sections.middle);
  cut.end = axis;
  return cut.getSections() == sections ? std::optional(cut) : std::nullopt;
}

Sections Cut::getSections() const {
  ArrayRef<Extent> all = shape;
  return {product(all.take_front(begin)),
          product(all.slice(begin, end - begin)), product(all.drop_front(end))};
}

Axes Cut::getOthers() const {
  return getAxes(std::ssize(shape), llvm::to_vector(llvm::seq(begin, end)));
}
