// The geometry of a window that slides over the axes after batch and channel.

#ifndef HEADWATER_LIB_ONNX_IMPORT_OPS_WINDOW_H
#define HEADWATER_LIB_ONNX_IMPORT_OPS_WINDOW_H

#include "Common.h"

namespace headwater::onnx_import {

struct Window {
  /// Reads the attributes `strides`, `dilations`, `pads` and `auto_pad`.
  Window(Node &n, ShapeRef kernel);

  /// Settles the pads, and returns how many windows fit along each axis.
  Shape slideOver(Node &n, ShapeRef input);

  /// How many elements a window reaches across.
  Extent getSpan(int64_t axis) const {
    return (kernel[axis] - 1) * dilations[axis] + 1;
  }
  /// Divides `total` between the two ends of an axis, as `auto_pad` says.
  void setPads(int64_t axis, Extent total);
  /// The input position of each tap of each of `count` windows.
  Array getPositions(graph::GraphBuilder &b, int64_t axis, Extent count) const;

  int64_t rank;
  Shape kernel, before, after;
  Axes strides, dilations;
  llvm::StringRef autoPad;
};

/// An attribute that has `count` integers of at least `least`, its default.
Axes getPerAxis(Node &n, llvm::StringRef name, int64_t count, int64_t least);

/// Part of `addWindowRules`.
void addPoolRules(RuleTable &table);

/// The convolution that the node's attributes describe, without a bias.
Array convolve(Node &n, Array x, Array kernel);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_OPS_WINDOW_H
