// Winograd's algorithm for kernels of 3x3, as products with constant matrices.

#ifndef HEADWATER_LIB_ONNX_EXPORT_WINOGRAD_H
#define HEADWATER_LIB_ONNX_EXPORT_WINOGRAD_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::exporter {

/// A tile of the output takes one product for each place in its patch of the
/// input, and not nine for each of its own. The input, the kernel and the
/// output are each taken to those products' factors, and one of them comes
/// back.
///
/// Arrays are float32 [square, x, y], and only the squares change.
class Winograd {
public:
  /// The side of a tile is 2 or 4.
  explicit Winograd(int64_t tile);

  int64_t getTile() const { return tile; }
  int64_t getPatch() const { return tile + kTaps - 1; }

  graph::Array fromInput(graph::Array patches) const;
  graph::Array fromKernel(graph::Array taps) const;
  graph::Array fromOutput(graph::Array tiles) const;
  graph::Array toKernel(graph::Array products) const;
  graph::Array toOutput(graph::Array products) const;

private:
  static constexpr int64_t kTaps = 3;
  using Matrix = llvm::SmallVector<llvm::SmallVector<double>, 6>;

  int64_t tile;
  /// These have a row for each factor along one axis.
  Matrix input, kernel, output;
};

} // namespace headwater::exporter

#endif // HEADWATER_LIB_ONNX_EXPORT_WINOGRAD_H
