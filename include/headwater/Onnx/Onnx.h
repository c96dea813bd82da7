// Reading and writing ONNX files. Nothing outside lib/Onnx sees protobuf.
//
// An imported module keeps what export needs in its attributes:
//
//   onnx.opsets      {ai.onnx = 17, com.microsoft = 1}
//   onnx.ir_version  8
//   onnx.graph_name  "main_graph"
//   onnx.extras      a serialized ModelProto with only metadata, and the local
//                    functions that opaque nodes call; absent if there are none
//   onnx.fixed       names of initializers that became inline constants
//   onnx.notes       what someone who trains the model should know about it

#ifndef HEADWATER_ONNX_ONNX_H
#define HEADWATER_ONNX_ONNX_H

#include "headwater/Runtime/Tensor.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

#include <string>
#include <vector>

namespace headwater {

/// Changes to which initializers are one weight, by names or globs.
/// docs/files.md says what each chooses.
struct WeightSharing {
  std::vector<std::string> tie, untie;
};

struct ImportOptions {
  /// Data that the model will be given, if it is known. Where the file leaves
  /// something open, such as an input's rank, or whether two axes that are
  /// broadcast together are equal, the import settles it as the example shows,
  /// and requires that of other data.
  const NamedTensors *example = nullptr;
  /// Whether the module need only be right for `example` itself, so that the
  /// values of inputs that decide axes, ranks and shapes may be read.
  bool specialize = false;
  /// Names or globs of initializers that must become weights, however small.
  std::vector<std::string> weights;
  /// The same for those that must be parameters, however they are used.
  std::vector<std::string> parameters;
  /// The tensors of a run that is resumed. None is guessed to be a buffer.
  std::vector<std::string> resumed;
  WeightSharing sharing;
  /// An inner tensor to add to the outputs, if there is one of this name.
  std::string output;
  /// Whether to fill in `onnx.notes`, which may mean comparing weights.
  bool takeNotes = true;
  /// Whether every Dropout drops, whatever its `training_mode`.
  bool forceDropout = false;
  /// Whether the new running statistics of a BatchNormalization in training
  /// mode become results that update the old ones.
  bool updateStatistics = false;
  /// Whether no Dropout drops and every BatchNormalization uses its running
  /// statistics, whatever their `training_mode`.
  bool evaluate = false;
  /// Whether the module is for a device, which has no loops.
  bool unrollLoops = false;
};

/// Whether the extension is .onnx or .onnxtxt.
bool isOnnxPath(llvm::StringRef path);

/// These report their errors as diagnostics. Files appear whole or not at all.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(llvm::StringRef path,
                                             mlir::MLIRContext &context,
                                             const ImportOptions &options = {});
mlir::LogicalResult exportOnnx(mlir::ModuleOp module, llvm::StringRef path);

/// The import table in Markdown, as docs/operators.md shows it.
void printOperatorTable(llvm::raw_ostream &os);

/// Writes the model at `path` to `output`, changed only in these initializers.
/// From a folder of artifacts, `output` may be such a folder too.
mlir::LogicalResult mergeWeights(llvm::StringRef path,
                                 const NamedTensors &weights,
                                 llvm::StringRef output,
                                 mlir::MLIRContext &context,
                                 const WeightSharing &sharing = {});

/// Says, before they are trained, whether the weights `names` could be merged.
mlir::LogicalResult checkMergeable(llvm::StringRef path,
                                   llvm::ArrayRef<std::string> names,
                                   llvm::StringRef output,
                                   mlir::MLIRContext &context,
                                   const WeightSharing &sharing);

} // namespace headwater

#endif // HEADWATER_ONNX_ONNX_H
