// The weights that a file keeps in the branches of an If or the body of a Loop.

#ifndef HEADWATER_LIB_ONNX_IMPORT_INNERWEIGHTS_H
#define HEADWATER_LIB_ONNX_IMPORT_INNERWEIGHTS_H

#include "llvm/ADT/StringSet.h"

#include <onnx/onnx_pb.h>

namespace headwater::onnx_import {

/// The floats of an initializer or a Constant node of a subgraph.
struct InnerWeight {
  onnx::GraphProto *owner;
  onnx::TensorProto *tensor;
  bool isInitializer;
  /// What the owner calls it, and a name that nothing else in the model has.
  std::string localName, name;
};

/// As in the main graph, Constant nodes count only if no initializer does.
std::vector<InnerWeight> findInnerWeights(onnx::GraphProto &main);

/// Moves them to the main graph, and returns the names that they have there.
llvm::StringSet<> liftInnerWeights(onnx::GraphProto &main);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_INNERWEIGHTS_H
