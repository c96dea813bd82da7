// Between [n, c, spatial...] and [n, spatial..., c].

#ifndef HEADWATER_PASSES_LAYOUT_CHANNELS_H
#define HEADWATER_PASSES_LAYOUT_CHANNELS_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::graph {

/// 0, 2, 3, ..., 1
Axes getChannelsLastOrder(int64_t rank);
Axes getChannelsFirstOrder(int64_t rank);
Array moveChannelsLast(GraphBuilder &b, mlir::Value value);
Array moveChannelsFirst(GraphBuilder &b, mlir::Value value);

/// Whether a convolution makes each channel from that one alone.
template <typename Op>
bool isDepthwise(Op op) {
  llvm::ArrayRef<Extent> kernel = shapeOf(op.getKernel());
  return op.getGroups() > 1 && kernel[0] == op.getGroups() && kernel[1] == 1;
}

/// The elements of an array as three axes, whatever its shape.
struct Sections {
  Extent outer, middle, inner;

  bool operator==(const Sections &) const = default;
};

/// A shape whose axes from `begin` up to `end` are the middle section.
struct Cut {
  Shape shape;
  int64_t begin = 0, end = 0;
  /// For each axis, the one of the uncut shape that it is a part of.
  Axes owners;

  /// Splits the axes of `shape` that a section ends in, if they divide evenly.
  static std::optional<Cut> get(llvm::ArrayRef<Extent> shape,
                                const Sections &sections);

  bool splitsAxes() const {
    return !owners.empty() && owners.back() + 1 != std::ssize(owners);
  }
  Sections getSections() const;
  /// All axes but those of the middle.
  Axes getOthers() const;
};

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LAYOUT_CHANNELS_H
