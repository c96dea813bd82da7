#include "headwater/Driver/Compiler.h"

#include "headwater/Codegen/Program.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Driver/Adapters.h"
#include "headwater/Interpreter/Check.h"
#include "headwater/Interpreter/Interpreter.h"
#include "headwater/Registration.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Turns MLIR's diagnostics into messages about the user's file and nodes.
class Compiler::Diagnostics : public ScopedDiagnosticHandler {
public:
  Diagnostics(MLIRContext &context, std::string path, bool isQuiet)
      : ScopedDiagnosticHandler(&context), path(std::move(path)),
        isQuiet(isQuiet) {
    setHandler([this](Diagnostic &diagnostic) { handle(diagnostic); });
  }

  /// The errors so far, if `result` is a failure.
  absl::Status check(LogicalResult result) {
    if (succeeded(result))
      return absl::OkStatus();
    return absl::InvalidArgumentError(
        llvm::join(std::exchange(errors, {}), "\nerror: "));
  }

private:
  void handle(Diagnostic &diagnostic) {
    std::string text = diagnostic.str();
    SmallVector<StringRef> nodes = getNodeNames(diagnostic.getLocation());
    if (!nodes.empty() && !StringRef(text).contains(nodes[0]))
      text = (nodes[0] + ": " + text).str();
    for (Diagnostic &note : diagnostic.getNotes())
      text += "\nnote: " + note.str();

    if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
      errors.push_back(StringRef(text).contains(path) ? text
                                                      : path + ": " + text);
    else if (!isQuiet && said.insert(text).second)
      fmt::println(stderr, "{}: {}",
                   diagnostic.getSeverity() == DiagnosticSeverity::Warning
                       ? "warning"
                       : "remark",
                   text);
  }

  std::string path;
  bool isQuiet;
  SmallVector<std::string> errors;
  /// A second variant would repeat the first one's warnings.
  llvm::StringSet<> said;
};

Compiler::Compiler(std::string path, CompilerOptions options)
    : path(std::move(path)), options(std::move(options)),
      diagnostics(std::make_unique<Diagnostics>(context, this->path,
                                                this->options.isQuiet)) {
  [[maybe_unused]] static bool isRegistered = (registerPasses(), true);
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.loadAllAvailableDialects();
  context.printOpOnDiagnostic(false);
  this->options.pipeline.example = &this->options.example;
}

Compiler::~Compiler() = default;

ImportOptions Compiler::getImportOptions() const {
  return {.example = options.example.empty() ? nullptr : &options.example,
          .specialize = options.specialize,
          .weights = options.pipeline.wrt,
          .parameters = options.parameters,
          .resumed = options.resumed,
          .sharing = options.sharing,
          .output = options.pipeline.of,
          .takeNotes = false,
          .forceDropout = options.forceDropout,
          .updateStatistics =
              options.pipeline.device && !options.pipeline.optimizer.empty(),
          .unrollLoops = options.pipeline.device.has_value()};
}

absl::StatusOr<Compiler::Module>
Compiler::importModel(const ImportOptions &importOptions) {
  Module module = importOnnx(path, context, importOptions);
  ABSL_RETURN_IF_ERROR(diagnostics->check(success(bool(module))));
  return module;
}

absl::StatusOr<std::unique_ptr<Compiler>>
Compiler::open(const std::string &path, CompilerOptions given) {
  std::unique_ptr<Compiler> compiler(new Compiler(path, std::move(given)));
  ImportOptions importOptions = compiler->getImportOptions();
  importOptions.takeNotes = compiler->options.takeNotes;
  ABSL_ASSIGN_OR_RETURN(compiler->imported,
                        compiler->importModel(importOptions));
  if (compiler->options.evaluate) {
    importOptions.evaluate = true;
    ABSL_ASSIGN_OR_RETURN(compiler->evaluated,
                          compiler->importModel(importOptions));
  }
  if (auto notes =
          (*compiler->imported)->getAttrOfType<ArrayAttr>("onnx.notes"))
    for (StringRef note : notes.getAsValueRange<StringAttr>())
      fmt::println(stderr, "note: {}", note.str());
  return compiler;
}

absl::Status Compiler::runPipeline(PipelineBuilder build,
                                   const PipelineOptions &pipeline,
                                   ModuleOp module, Statistics *statistics) {
  auto manager = PassManager::on<ModuleOp>(&context);
  build(manager, pipeline);
  if (statistics)
    manager.addInstrumentation(statistics->createRecorder());
  PassChecker checker(options.example);
  if (options.check)
    checker.attachTo(manager);
  // To verify after each pass takes a sixth of the time, so only `check` does.
  manager.enableVerifier(options.check);
  ABSL_RETURN_IF_ERROR(diagnostics->check(failure(failed(manager.run(module)) ||
                                                  failed(verify(module)) ||
                                                  checker.foundDifference())));
  if (statistics)
    statistics->endRecord(Model::get(module));
  return absl::OkStatus();
}

absl::StatusOr<Compiler::Module>
Compiler::transform(Job job, const PipelineOptions &pipeline,
                    Statistics *statistics) {
  Module module = imported->clone();
  ABSL_RETURN_IF_ERROR(runPipeline(job == Job::Training ? buildTrainingPipeline
                                   : job == Job::Autograd
                                       ? buildAutogradPipeline
                                       : buildInferencePipeline,
                                   pipeline, *module, statistics));
  if (job == Job::Training && evaluated)
    ABSL_RETURN_IF_ERROR(addEvaluation(*module, pipeline));
  return module;
}

absl::Status Compiler::addEvaluation(ModuleOp module,
                                     PipelineOptions pipeline) {
  pipeline.accumulate = pipeline.remarks = false;
  pipeline.zeroStage.reset();

  Module lowered = evaluated->clone();
  ABSL_RETURN_IF_ERROR(
      runPipeline(buildEvaluationPipeline, pipeline, *lowered));
  Model::get(*lowered).getFunction().setName(kEvaluateEntry);
  for (auto function :
       llvm::make_early_inc_range(lowered->getOps<func::FuncOp>()))
    function->moveBefore(module.getBody(), module.getBody()->end());
  return absl::OkStatus();
}

absl::StatusOr<Compiler::Module> Compiler::transform(Job job,
                                                     Statistics *statistics) {
  return transform(job, options.pipeline, statistics);
}

/// Whether a variant for padding on the left would gain over one for any mask.
static bool mayPadLeft(ModuleOp usual, const PipelineOptions &pipeline) {
  auto find = [](AttentionOp op) {
    return op.getCausal() && op.getKeyLengths() && !op.getBias()
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  return !llvm::is_contained(pipeline.disabledPasses, "pack-tokens") &&
         usual.walk(find).wasInterrupted();
}

absl::StatusOr<Compiler::Module>
Compiler::transformNext(Job job, Assumptions &assumptions, bool padsLeft) {
  if (assumptions == Assumptions::Usual && padsLeft)
    assumptions = Assumptions::LeftPadding;
  else if (assumptions < Assumptions::AnyMask)
    assumptions = Assumptions::AnyMask;
  else
    assumptions = Assumptions::None;
  PipelineOptions general = options.pipeline;
  general.assumptions = assumptions;
  return transform(job, general, nullptr);
}

absl::Status Compiler::exportModel(ModuleOp module, const std::string &output) {
  return diagnostics->check(exportOnnx(module, output));
}

absl::Status Compiler::exportArtifacts(const std::string &folder) {
  PipelineOptions pipeline = options.pipeline;
  OptimizerSettings settings = {std::exchange(pipeline.optimizer, ""),
                                pipeline.weightDecay, pipeline.decayVectors,
                                pipeline.clipNorm};
  ABSL_RETURN_IF_ERROR(checkOptimizerSettings(settings));
  pipeline.lossOnly = true;
  ImportOptions forTraining = getImportOptions(), forEvaluation = forTraining;
  forTraining.updateStatistics = forEvaluation.evaluate = true;
  ABSL_ASSIGN_OR_RETURN(Module training, importModel(forTraining));
  ABSL_RETURN_IF_ERROR(runPipeline(buildTrainingPipeline, pipeline, *training));

  // The API cuts a model for inference out of this one, by its outputs' names.
  ABSL_ASSIGN_OR_RETURN(Module evaluation, importModel(forEvaluation));
  for (const Model::Result &output : Model::get(*evaluation).getResults())
    if (output.name != "loss" && output.updates.empty())
      pipeline.keep.push_back(output.name);
  pipeline.remarks = pipeline.nameBlockers = false;
  ABSL_RETURN_IF_ERROR(runPipeline(buildLossPipeline, pipeline, *evaluation));
  return diagnostics->check(headwater::exportArtifacts(
      *training, *evaluation, pipeline.loss.empty() ? pipeline.of : "loss",
      settings, folder));
}

absl::StatusOr<ProgramBytes>
Compiler::compileVariants(Job job, ArrayRef<ModuleOp> variants) {
  FailureOr<ProgramBytes> program =
      codegen::compileProgram(variants,
                              job == Job::Training   ? kStepEntry
                              : job == Job::Autograd ? kForwardEntry
                                                     : kRunEntry,
                              *options.pipeline.device);
  ABSL_RETURN_IF_ERROR(diagnostics->check(program));
  return std::move(*program);
}

absl::StatusOr<ProgramBytes> Compiler::compile(Job job, ModuleOp module,
                                               bool complete) {
  auto guards = [](AssumeOp) { return WalkResult::interrupt(); };
  SmallVector<ModuleOp> variants = {module};
  std::vector<Module> owners;
  Assumptions assumptions = options.pipeline.assumptions;
  while (complete && assumptions != Assumptions::None &&
         variants.back().walk(guards).wasInterrupted()) {
    ABSL_ASSIGN_OR_RETURN(
        owners.emplace_back(),
        transformNext(job, assumptions, mayPadLeft(module, options.pipeline)));
    variants.push_back(*owners.back());
  }
  return compileVariants(job, variants);
}

SessionOptions Compiler::getSessionOptions(Job job, ModuleOp module) {
  return {.loadWeight = [arguments = indexArguments(Model::get(module))](
                            std::string_view name) -> absl::StatusOr<Tensor> {
            if (BlockArgument weight = arguments.lookup(name))
              return loadWeight(weight);
            return absl::NotFoundError(
                fmt::format("the model has no weight named '{}'", name));
          },
          .compileFallback =
              [this, job, assumptions = options.pipeline.assumptions,
               padsLeft = mayPadLeft(module, options.pipeline)]() mutable
              -> absl::StatusOr<ProgramBytes> {
            ABSL_ASSIGN_OR_RETURN(Module general,
                                  transformNext(job, assumptions, padsLeft));
            return compileVariants(job, *general);
          }};
}

absl::Status Compiler::checkMerge(ModuleOp module, const std::string &output) {
  std::vector<std::string> names;
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    llvm::StringMap<BlockArgument> states = indexArguments(Model(function));
    for (const Model::Result &result : Model(function).getResults()) {
      BlockArgument state = states.lookup(result.updates);
      StringRef name = result.updates;
      if (state && getData(state) && !name.ends_with(kRightSuffix)) {
        name.consume_back(kLeftSuffix);
        names.push_back(name.str());
      }
    }
  }
  return diagnostics->check(
      checkMergeable(path, names, output, context, options.sharing));
}

absl::Status Compiler::merge(NamedTensors weights, ModuleOp module,
                             const std::string &output) {
  ABSL_RETURN_IF_ERROR(foldAdapters(weights, Model::get(module)));
  return diagnostics->check(
      mergeWeights(path, weights, output, context, options.sharing));
}

absl::StatusOr<NamedTensors> headwater::loadWeights(Model model) {
  NamedTensors weights;
  for (BlockArgument argument : model.getArguments()) {
    if (!getData(argument))
      continue;
    ABSL_ASSIGN_OR_RETURN(weights[graph::getName(argument)],
                          loadWeight(argument));
  }
  return weights;
}
