// One model on its way from a file to a file or a program.

#ifndef HEADWATER_DRIVER_COMPILER_H
#define HEADWATER_DRIVER_COMPILER_H

#include "headwater/Driver/Statistics.h"
#include "headwater/Onnx/Artifacts.h"
#include "headwater/Onnx/Onnx.h"
#include "headwater/Pipelines.h"
#include "headwater/Runtime/Session.h"

#include <absl/status/statusor.h>

namespace headwater {

enum class Job : uint8_t { Inference, Training, Autograd };

struct CompilerOptions {
  PipelineOptions pipeline;
  /// Data like that which the model will get. ImportOptions says what for.
  NamedTensors example;
  bool specialize = false;
  /// Whether to compare the results before and after each pass.
  bool check = false;
  /// Whether a training step comes with the entry that evaluates.
  bool evaluate = false;
  /// These go to the importer too. Its notes are printed.
  std::vector<std::string> parameters;
  std::vector<std::string> resumed;
  WeightSharing sharing;
  bool forceDropout = false;
  bool takeNotes = false;
  /// Whether to keep warnings and remarks back, as all ranks but one do.
  bool isQuiet = false;
};

/// Errors come back as statuses that name the model's file. Warnings and
/// remarks go to standard error.
class Compiler {
public:
  static absl::StatusOr<std::unique_ptr<Compiler>>
  open(const std::string &path, CompilerOptions options);
  ~Compiler();

  /// The model as it was imported.
  mlir::ModuleOp getModule() const { return *imported; }
  const CompilerOptions &getOptions() const { return options; }

  using Module = mlir::OwningOpRef<mlir::ModuleOp>;

  /// Runs the job's pipeline on a copy of the model.
  absl::StatusOr<Module> transform(Job job, Statistics *statistics = nullptr);

  absl::Status exportModel(mlir::ModuleOp module, const std::string &output);

  /// Writes ONNX Runtime's training artifacts into `folder`.
  absl::Status exportArtifacts(const std::string &folder);

  /// The program for a module that `transform` gave for a device. If the module
  /// has guards, `complete` adds the variants that run when one fails.
  absl::StatusOr<ProgramBytes> compile(Job job, mlir::ModuleOp module,
                                       bool complete);

  /// What a session needs in order to load weights and compile those variants
  /// later. The compiler and the module must outlive the session.
  SessionOptions getSessionOptions(Job job, mlir::ModuleOp module);

  /// Says whether `merge` will take the weights that `module` updates.
  absl::Status checkMerge(mlir::ModuleOp module, const std::string &output);

  /// Writes the model's file again with these weights, and with any adapters
  /// among them folded in. `module` gives what they lack for that.
  absl::Status merge(NamedTensors weights, mlir::ModuleOp module,
                     const std::string &output);

private:
  Compiler(std::string path, CompilerOptions options);

  ImportOptions getImportOptions() const;
  absl::StatusOr<Module> importModel(const ImportOptions &importOptions);
  using PipelineBuilder = void(mlir::OpPassManager &, const PipelineOptions &);
  absl::Status runPipeline(PipelineBuilder build,
                           const PipelineOptions &pipeline,
                           mlir::ModuleOp module,
                           Statistics *statistics = nullptr);

  absl::StatusOr<Module> transform(Job job, const PipelineOptions &pipeline,
                                   Statistics *statistics);
  absl::Status addEvaluation(mlir::ModuleOp module, PipelineOptions pipeline);
  /// Weakens `assumptions` by one step, and gives the variant for those. That
  /// for padding on the left is passed over unless `padsLeft`.
  absl::StatusOr<Module> transformNext(Job job, Assumptions &assumptions,
                                       bool padsLeft);
  absl::StatusOr<ProgramBytes>
  compileVariants(Job job, llvm::ArrayRef<mlir::ModuleOp> variants);

  class Diagnostics;
  std::string path;
  CompilerOptions options;
  mlir::MLIRContext context;
  std::unique_ptr<Diagnostics> diagnostics;
  Module imported;
  /// The model again, with dropout off and running statistics.
  Module evaluated;
};

absl::StatusOr<NamedTensors> loadWeights(graph::Model model);

} // namespace headwater

#endif // HEADWATER_DRIVER_COMPILER_H
