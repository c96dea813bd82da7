// What the nodes of a model show about the extents of its inputs.

#ifndef HEADWATER_LIB_ONNX_IMPORT_FACTS_H
#define HEADWATER_LIB_ONNX_IMPORT_FACTS_H

#include "headwater/Dialect/Graph/Extent.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/DenseSet.h"

#include <vector>

namespace headwater::onnx_import {

/// Equations between extents. Where one can be solved for an atom, that atom is
/// replaced from then on, so that its two sides become the same extent.
class Facts {
public:
  struct Equation {
    graph::Extent lhs, rhs;
    /// The node that needs it, and what to tell the user if it fails.
    std::string node, message;
  };

  /// Symbols and counts are declared from the one that is best kept to the one
  /// that is best replaced.
  void declare(graph::Extent symbol);

  /// Returns whether the equation could be solved.
  bool add(const Equation &equation);
  llvm::ArrayRef<Equation> getEquations() const { return equations; }
  /// Forgets all but the first `count` equations.
  void truncate(size_t count);

  graph::Extent simplify(graph::Extent extent) const;
  graph::Shape simplify(llvm::ArrayRef<graph::Extent> shape) const;
  bool areEqual(graph::Extent lhs, graph::Extent rhs) const;

  /// What two axes broadcast to: the larger, unless one is 0.
  graph::Extent join(graph::Extent lhs, graph::Extent rhs);

private:
  bool solve(graph::Extent zero);

  std::vector<Equation> equations;
  llvm::DenseMap<graph::Extent, size_t> ages;
  llvm::DenseMap<graph::Extent, graph::Extent> replacements;
  /// The differences of the equations that could not be solved.
  llvm::DenseSet<graph::Extent> zeros;
  /// The axes that each result of `join` came from, none of them such a result.
  llvm::DenseMap<graph::Extent, graph::Shape> joins;
};

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_FACTS_H
