// The commands that turn a model into a file, or run it.

#include "Commands.h"

#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Driver/Compiler.h"
#include "headwater/Driver/NonFinite.h"
#include "headwater/Interpreter/Interpreter.h"
#include "headwater/Runtime/Entries.h"
#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/IO/TensorFile.h"
#include "headwater/Runtime/Training/Checkpoint.h"
#include "headwater/Runtime/Training/Launch.h"
#include "headwater/Runtime/Training/Weights.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <filesystem>
#include <numeric>
#include <thread>

using namespace headwater;

static absl::Status checkWritableModel(const std::string &path) {
  if (!isOnnxPath(path))
    return absl::InvalidArgumentError(
        fmt::format("{}: a model's name must end in .onnx or .onnxtxt", path));
  return checkWritable(path);
}

/// The weights of a folder of artifacts may go into another folder.
static absl::Status checkWritableWeights(const Flags &flags) {
  const std::string &path = flags.output;
  bool namesFile = isOnnxPath(path) || path.ends_with(".safetensors") ||
                   path.ends_with(".npz");
  return std::filesystem::is_directory(flags.model) && !namesFile
             ? checkWritableFolder(path)
             : checkWritableModel(path);
}

static absl::StatusOr<DeviceInfo> findDevice(const Flags &flags) {
  if (flags.arch == "x86-64-v2")
    return DeviceInfo{Target::Cpu, flags.arch, {"sse4.2", "popcnt"}};
  if (!flags.arch.empty())
    return DeviceInfo{Target::Cuda, flags.arch, {flags.arch}};
  if (flags.device)
    return probeDevice(*flags.device);
  absl::StatusOr<DeviceInfo> gpu = probeDevice(Target::Cuda);
  // A GPU that is there but cannot be used is worth a word.
  if (!gpu.ok() && std::filesystem::exists("/dev/nvidiactl"))
    fmt::println(stderr, "warning: not using the GPU: {}",
                 gpu.status().message());
  return gpu.ok() ? gpu : probeDevice(Target::Cpu);
}

static CompilerOptions getExportOptions(const Flags &flags) {
  CompilerOptions options = {.pipeline = flags.pipeline,
                             .check = flags.check,
                             .parameters = flags.parameters,
                             .sharing = flags.sharing,
                             .forceDropout = flags.dropout};
  options.pipeline.precision = flags.precision.value_or(Precision::Fp32);
  options.pipeline.lr = flags.training.schedule.peak;
  options.pipeline.seed = flags.training.seed;
  options.pipeline.weightDecay =
      flags.weightDecay.value_or(options.pipeline.weightDecay);
  options.pipeline.clipNorm =
      flags.clipNorm.value_or(options.pipeline.clipNorm);
  return options;
}

static absl::StatusOr<CompilerOptions> getDeviceOptions(const Flags &flags) {
  CompilerOptions options = getExportOptions(flags);
  ABSL_ASSIGN_OR_RETURN(options.pipeline.device, findDevice(flags));
  if (!flags.isQuiet)
    fmt::println(stderr, "device: {}", options.pipeline.device->name);
  return options;
}

/// Each tensor of `file` that can be read, cut to at most `rows` rows. Whether
/// the model needs the others is not known yet.
static NamedTensors readExample(const TensorFile &file,
                                std::optional<int64_t> rows) {
  NamedTensors example;
  for (const std::string &name : file.getNames()) {
    absl::StatusOr<StoredTensor> stored = file.find(name);
    if (!stored.ok())
      continue;
    if (!rows || stored->shape.empty() || stored->shape[0] <= *rows) {
      example[name] = stored->load();
      continue;
    }
    std::vector<int64_t> first(*rows);
    std::iota(first.begin(), first.end(), 0);
    example[name] = stored->loadRows(first);
  }
  return example;
}

/// Unless the flags name one, it is that of a folder of artifacts, or AdamW.
static absl::Status chooseOptimizer(const Flags &flags,
                                    PipelineOptions &pipeline) {
  if (!pipeline.optimizer.empty())
    return absl::OkStatus();
  pipeline.optimizer = "adamw";
  if (!std::filesystem::is_directory(flags.model))
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(auto settings, readOptimizerSettings(flags.model));
  if (!settings)
    return absl::OkStatus();
  pipeline.optimizer = settings->optimizer;
  pipeline.weightDecay = flags.weightDecay.value_or(settings->weightDecay);
  pipeline.clipNorm = flags.clipNorm.value_or(settings->clipNorm);
  if (!flags.isQuiet)
    fmt::println(stderr,
                 "from the artifacts: --optimizer {} --weight-decay {:g} "
                 "--clip-norm {:g}",
                 pipeline.optimizer, pipeline.weightDecay, pipeline.clipNorm);
  return absl::OkStatus();
}

absl::StatusOr<CompilerOptions>
headwater::getTrainingOptions(const Flags &flags) {
  ABSL_ASSIGN_OR_RETURN(CompilerOptions options, getDeviceOptions(flags));
  PipelineOptions &pipeline = options.pipeline;
  options.takeNotes = !flags.isQuiet;
  options.isQuiet = flags.isQuiet;
  ABSL_RETURN_IF_ERROR(chooseOptimizer(flags, pipeline));
  pipeline.ranks = flags.ranks;
  if (flags.training.zeroStage || flags.ranks > 1)
    pipeline.zeroStage = flags.training.zeroStage.value_or(0);
  pipeline.accumulate = flags.training.accumulate > 1;
  pipeline.deterministic = flags.training.deterministic;
  pipeline.memoryBudget = flags.training.memoryBudget;
  if (!flags.precision && !flags.inference &&
      pipeline.device->target != Target::Cpu)
    pipeline.precision = Precision::Bf16;
  if (!flags.training.data.empty()) {
    ABSL_ASSIGN_OR_RETURN(auto data, TensorFile::open(flags.training.data));
    options.example = readExample(
        *data, flags.training.batchSize.value_or(kDefaultBatchSize));
  }
  return options;
}

static absl::Status exportJob(Job job, const Flags &flags) {
  ABSL_RETURN_IF_ERROR(checkWritableModel(flags.output));
  CompilerOptions options = getExportOptions(flags);
  options.takeNotes = options.pipeline.nameBlockers = job == Job::Training;
  ABSL_ASSIGN_OR_RETURN(auto compiler, Compiler::open(flags.model, options));
  ABSL_ASSIGN_OR_RETURN(Compiler::Module module, compiler->transform(job));
  return compiler->exportModel(*module, flags.output);
}

absl::Status headwater::optimizeCommand(const Flags &flags) {
  return exportJob(Job::Inference, flags);
}

absl::Status headwater::gradCommand(const Flags &flags) {
  if (flags.format == "standard")
    return exportJob(Job::Training, flags);
  ABSL_RETURN_IF_ERROR(checkWritableFolder(flags.output));
  CompilerOptions options = getExportOptions(flags);
  options.takeNotes = true;
  ABSL_RETURN_IF_ERROR(chooseOptimizer(flags, options.pipeline));
  ABSL_ASSIGN_OR_RETURN(auto compiler, Compiler::open(flags.model, options));
  return compiler->exportArtifacts(flags.output);
}

absl::Status headwater::runCommand(const Flags &flags) {
  ABSL_RETURN_IF_ERROR(checkWritableTensorFile(flags.output));
  ABSL_ASSIGN_OR_RETURN(CompilerOptions options, getDeviceOptions(flags));
  std::unique_ptr<TensorFile> file;
  if (!flags.tensors.empty()) {
    ABSL_ASSIGN_OR_RETURN(file, TensorFile::open(flags.tensors));
    options.example = readExample(*file, std::nullopt);
  }
  options.specialize = true;
  ABSL_ASSIGN_OR_RETURN(auto compiler, Compiler::open(flags.model, options));
  ABSL_ASSIGN_OR_RETURN(auto module, compiler->transform(Job::Inference));
  ABSL_ASSIGN_OR_RETURN(ProgramBytes program,
                        compiler->compile(Job::Inference, *module, false));

  SessionOptions sessionOptions =
      compiler->getSessionOptions(Job::Inference, *module);
  sessionOptions.seed = flags.training.seed;
  ABSL_ASSIGN_OR_RETURN(auto session,
                        Session::create(std::move(program), sessionOptions));
  NamedTensors inputs;
  for (const InputInfo &input : session->getInputs(kRunEntry)) {
    if (!file)
      return absl::InvalidArgumentError(
          fmt::format("{}: the model has the input '{}'; give it with --inputs",
                      flags.model, input.name));
    ABSL_ASSIGN_OR_RETURN(inputs[input.name],
                          file->readAs(input.name, input.dtype));
  }
  absl::StatusOr<NamedTensors> outputs = session->call(kRunEntry, inputs);
  ABSL_RETURN_IF_ERROR(
      addContext(outputs.status(), file ? flags.tensors : flags.model));
  return writeTensors(flags.output, *outputs);
}

namespace {
struct PreparedRun {
  std::unique_ptr<Compiler> compiler;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  ProgramBytes program;
  TrainingOptions training;
};
} // namespace

/// All that `train` does before it meets the other ranks. Gives the device.
static absl::StatusOr<Target> prepareTraining(Flags flags, const Launch &launch,
                                              PreparedRun &run) {
  flags.ranks = launch.rank.size;
  flags.isQuiet = !launch.isFirst();
  // A rank on its own has nothing to shard.
  if (flags.ranks == 1)
    flags.training.zeroStage.reset();
  if (launch.isFirst())
    ABSL_RETURN_IF_ERROR(checkWritableWeights(flags));
  ABSL_RETURN_IF_ERROR(checkSpares(flags.training.log, {flags.model}));
  ABSL_RETURN_IF_ERROR(checkTrainingFiles(flags.training));
  ABSL_ASSIGN_OR_RETURN(CompilerOptions options, getTrainingOptions(flags));
  options.evaluate = !flags.training.evalData.empty();
  // What is wrong with a checkpoint is said once it is read in full.
  if (flags.training.resume)
    if (auto saved =
            TensorFile::open(getCheckpointPath(flags.training.checkpoint));
        saved.ok())
      options.resumed = (*saved)->getNames();
  auto &[compiler, module, program, training] = run;
  ABSL_ASSIGN_OR_RETURN(compiler, Compiler::open(flags.model, options));
  std::jthread warmUp(warmUpDevice, options.pipeline.device->target,
                      launch.local.index);
  if (std::filesystem::is_directory(flags.model)) {
    ABSL_ASSIGN_OR_RETURN(training.moments, readOptimizerState(flags.model));
  }
  // The summary is not worth more than about half a second.
  Statistics statistics(options.example, /*patience=*/0x1p25);
  ABSL_ASSIGN_OR_RETURN(module,
                        compiler->transform(Job::Training, &statistics));
  ABSL_RETURN_IF_ERROR(compiler->checkMerge(*module, flags.output));
  if (launch.isFirst())
    fmt::print(stderr, "{}", statistics.summarize());
  ABSL_ASSIGN_OR_RETURN(program,
                        compiler->compile(Job::Training, *module, false));
  return options.pipeline.device->target;
}

absl::Status headwater::trainCommand(const Flags &flags) {
  ABSL_ASSIGN_OR_RETURN(Launch launch, Launch::find());
  launch.shareCores();
  PreparedRun run{.training = flags.training};
  ABSL_ASSIGN_OR_RETURN(
      Group group,
      launch.join(prepareTraining(flags, launch, run), flags.training.timeout));
  auto &[compiler, module, program, training] = run;
  auto explain = [&](const FailedStep &failed) {
    fmt::println(stderr, "a step has failed; looking for the node at fault");
    absl::StatusOr<std::string> finding = findNonFinite(*compiler, failed);
    return finding.ok() ? *finding
                        : fmt::format("cannot find the node at fault: {}",
                                      finding.status().message());
  };
  SessionOptions session = compiler->getSessionOptions(Job::Training, *module);
  session.group = group;
  ABSL_ASSIGN_OR_RETURN(NamedTensors weights,
                        train(std::move(program), session, training, explain));
  return launch.isFirst()
             ? compiler->merge(std::move(weights), *module, flags.output)
             : absl::OkStatus();
}

/// The user has not named this file, and it may well be a model's or the data.
static absl::Status checkReplaceable(const std::string &path,
                                     const Flags &flags) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::is_regular_file(path, error) || fs::is_empty(path, error))
    return absl::OkStatus();
  auto file = TensorFile::open(path);
  Metadata metadata = file.ok() ? (*file)->getMetadata() : Metadata();
  // Older weights have no mark, but lie beside their program.
  bool isOurs = metadata.contains(kWeightsKey)
                    ? metadata[kWeightsKey] == kFirstWeights
                    : fs::exists(flags.output, error);
  if (isOurs && !fs::equivalent(path, flags.training.data, error))
    return absl::OkStatus();
  return absl::AlreadyExistsError(fmt::format(
      "{}: the program's weights would replace this file\nnote: give the "
      "program another name, or remove the file",
      path));
}

absl::Status headwater::compileCommand(const Flags &flags) {
  std::string weightsPath =
      std::filesystem::path(flags.output).replace_extension("safetensors");
  if (weightsPath == flags.output)
    return absl::InvalidArgumentError(fmt::format(
        "{}: the weights will take that name; let the program's end in .hwp",
        flags.output));
  ABSL_RETURN_IF_ERROR(
      checkSpares(flags.output, {flags.model, flags.training.data}));
  ABSL_RETURN_IF_ERROR(checkReplaceable(weightsPath, flags));
  ABSL_RETURN_IF_ERROR(checkWritable(weightsPath));
  ABSL_ASSIGN_OR_RETURN(OutputFile output, OutputFile::create(flags.output));
  ABSL_ASSIGN_OR_RETURN(CompilerOptions options, getTrainingOptions(flags));
  Job job = flags.inference                     ? Job::Inference
            : flags.pipeline.backwardOf.empty() ? Job::Training
                                                : Job::Autograd;
  options.evaluate = job == Job::Training && !flags.noEvaluate;
  if (job == Job::Inference)
    options.pipeline.optimizer.clear();
  ABSL_ASSIGN_OR_RETURN(auto compiler, Compiler::open(flags.model, options));
  ABSL_ASSIGN_OR_RETURN(auto module, compiler->transform(job));
  ABSL_ASSIGN_OR_RETURN(ProgramBytes program,
                        compiler->compile(job, *module, true));
  appendChecksum(program);
  ABSL_ASSIGN_OR_RETURN(NamedTensors weights,
                        loadWeights(graph::Model::get(*module)));
  ABSL_RETURN_IF_ERROR(output.write(std::as_bytes(std::span(program))));
  ABSL_RETURN_IF_ERROR(
      writeSafetensors(weightsPath, weights, {{kWeightsKey, kFirstWeights}}));
  return output.commit();
}

absl::Status headwater::mergeCommand(const Flags &flags) {
  ABSL_RETURN_IF_ERROR(checkWritableWeights(flags));
  ABSL_ASSIGN_OR_RETURN(auto file, TensorFile::open(flags.tensors));
  ABSL_ASSIGN_OR_RETURN(
      NamedTensors weights,
      readWeights(*file, [](std::string_view) { return false; }));
  ABSL_ASSIGN_OR_RETURN(
      auto compiler, Compiler::open(flags.model, {.sharing = flags.sharing}));
  return compiler->merge(std::move(weights), compiler->getModule(),
                         flags.output);
}
