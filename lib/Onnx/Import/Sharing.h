// Which of a file's initializers are one weight. Exporters split tied weights,
// and merge those that are only equal.

#ifndef HEADWATER_LIB_ONNX_IMPORT_SHARING_H
#define HEADWATER_LIB_ONNX_IMPORT_SHARING_H

#include "ModelFile.h"

#include "headwater/Onnx/Onnx.h"

#include "llvm/ADT/StringSet.h"

namespace headwater::onnx_import {

/// A name whose elements are those of an initializer.
struct Twin {
  std::string name, original;
  bool isTransposed = false;
};

/// The matrices that equal an earlier one, or its transpose.
std::vector<Twin> findCopies(ModelFile &file, mlir::MLIRContext *context);

/// The outputs of Identity nodes that read an initializer which has other uses.
std::vector<Twin> findAliases(const onnx::GraphProto &graph);

/// The float initializers that several nodes read.
llvm::StringSet<> findShared(const onnx::GraphProto &graph);

/// Edits the file's graph, so that import and merge see the same weights.
void changeSharing(ModelFile &file, const WeightSharing &sharing,
                   mlir::MLIRContext *context);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_SHARING_H
