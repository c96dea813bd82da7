// The weights that a file keeps in the branches of an If or the body of a Loop.

#ifndef HEADWATER_LIB_ONNX_IMPORT_INNERWEIGHTS_H
#define HEADWATER_LIB_ONNX_IMPORT_INNERWEIGHTS_H

#include "ModelFile.h"

#include "headwater/Onnx/Onnx.h"

#include "llvm/ADT/StringSet.h"

namespace headwater::onnx_import {

/// The floats of an initializer or a Constant node of a subgraph.
struct InnerTensor {
  onnx::GraphProto *owner;
  onnx::TensorProto *tensor;
  bool isInitializer;
  /// What the owner calls it, and a name that nothing else in the model has.
  std::string localName, name;
};

std::vector<InnerTensor> findInnerTensors(onnx::GraphProto &main);

/// Moves those that may be trained to the main graph, and returns the names
/// that they have there.
llvm::StringSet<> liftInnerWeights(ModelFile &file,
                                   const ImportOptions &options,
                                   mlir::MLIRContext *context);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_INNERWEIGHTS_H
