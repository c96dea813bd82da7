// Slices of one array with bounds of their own, laid end to end.

#ifndef HEADWATER_LIB_ONNX_IMPORT_OPS_SEGMENTS_H
#define HEADWATER_LIB_ONNX_IMPORT_OPS_SEGMENTS_H

#include "Common.h"

namespace headwater::onnx_import {

class Segments {
public:
  /// The bounds are vectors of i64, and mean what those of Slice do on an axis
  /// of this `length`. Segments may overlap or be empty.
  Segments(Node &n, Array starts, Array ends, Extent length);

  Extent getSourceLength() const { return length; }
  Extent countRows() const { return shapeOf(owners)[0]; }

  /// For each row, its segment's element of a vector.
  Array repeat(Array vector) const;

  /// The rows of all segments, from an array whose first axis they cut.
  Array take(Array source) const;

  /// These combine such rows into one for each segment. An empty one has a mean
  /// of zero.
  Array sum(Array rows) const;
  Array mean(Array rows) const;
  Array findExtreme(Array rows, bool greatest) const;

private:
  Array combine(Array rows, Array first, graph::Combiner combiner) const;

  Node &n;
  Extent length;
  /// For each segment, its count of rows.
  Array sizes;
  /// For each row, its segment and its place in the source.
  Array owners, positions;
};

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_OPS_SEGMENTS_H
