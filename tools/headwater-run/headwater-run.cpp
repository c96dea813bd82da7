// Trains a program from `headwater compile`, with the runtime alone.

#include "headwater/Runtime/Format.h"
#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/IO/TensorFile.h"
#include "headwater/Runtime/Training/Launch.h"
#include "headwater/Runtime/Training/Tool.h"
#include "headwater/Runtime/Training/Weights.h"

#include <CLI/CLI.hpp>
#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <filesystem>

using namespace headwater;

namespace {
struct Options {
  std::string program;
  std::string weights;
  std::string output;
  TrainingOptions training;
};
} // namespace

/// Reads a training program, and says which device it will run on.
static absl::StatusOr<ProgramBytes> loadProgram(const std::string &path,
                                                const TrainingOptions &options,
                                                const Launch &launch) {
  ABSL_ASSIGN_OR_RETURN(MappedFile file, MappedFile::open(path));
  ProgramBytes bytes(file.getText().begin(), file.getText().end());
  flatbuffers::Verifier verifier(bytes.data(), bytes.size(),
                                 {.max_tables = UINT32_MAX});
  if (!format::VerifyProgramBuffer(verifier))
    return absl::InvalidArgumentError(fmt::format(
        "{}: not a program, or a truncated one; `headwater compile` makes them",
        path));

  const format::Program &program = *format::GetProgram(bytes.data());
  for (const format::Variant *variant : items(program.variants())) {
    if (options.zeroStage.value_or(variant->zero_stage()) !=
            variant->zero_stage() &&
        launch.rank.size > 1)
      return absl::FailedPreconditionError(
          fmt::format("{0}: --zero-stage {1} needs a program that was compiled "
                      "with --zero-stage {1}",
                      path, *options.zeroStage));
    if (options.deterministic && program.target() == Target::Cuda &&
        !variant->deterministic())
      return absl::FailedPreconditionError(
          fmt::format("{}: --deterministic needs a program that was compiled "
                      "with --deterministic",
                      path));
  }

  absl::StatusOr<DeviceInfo> device = probeDevice(program.target());
  ABSL_RETURN_IF_ERROR(addContext(device.status(), path));
  if (launch.isFirst())
    fmt::print(stderr, "device: {}\n", device->name);
  return bytes;
}

static absl::StatusOr<std::unique_ptr<TensorFile>>
openWeights(const Options &options) {
  std::string path = options.weights;
  if (path.empty())
    path =
        std::filesystem::path(options.program).replace_extension("safetensors");
  absl::StatusOr<std::unique_ptr<TensorFile>> weights = TensorFile::open(path);
  if (weights.ok())
    return weights;
  return absl::Status(
      weights.status().code(),
      fmt::format("{}\nnote: `headwater compile` writes the first "
                  "weights beside the program; --weights names others",
                  weights.status().message()));
}

static bool hasState(const format::Program &program, std::string_view name) {
  for (const format::Variant *variant : items(program.variants()))
    for (const format::State *state : items(variant->states()))
      if (text(state->name()) == name)
        return true;
  return false;
}

static absl::Status run(const Options &options) {
  ABSL_ASSIGN_OR_RETURN(Launch launch, Launch::find());
  launch.shareCores();
  ProgramBytes program;
  std::unique_ptr<TensorFile> weights;
  auto prepare = [&]() -> absl::StatusOr<Target> {
    if (launch.isFirst())
      ABSL_RETURN_IF_ERROR(checkWritableTensorFile(options.output));
    ABSL_RETURN_IF_ERROR(checkSpares(
        options.output, {options.training.data, options.training.evalData}));
    ABSL_ASSIGN_OR_RETURN(
        program, loadProgram(options.program, options.training, launch));
    ABSL_ASSIGN_OR_RETURN(weights, openWeights(options));
    ABSL_RETURN_IF_ERROR(checkTrainingFiles(options.training));
    const format::Program &parsed = *format::GetProgram(program.data());
    ABSL_RETURN_IF_ERROR(
        checkAdapters(*weights, std::bind_front(hasState, std::cref(parsed))));
    return parsed.target();
  };

  SessionOptions session{
      .loadWeight = [&](std::string_view name) { return weights->read(name); }};
  ABSL_ASSIGN_OR_RETURN(session.group,
                        launch.join(prepare(), options.training.timeout));
  ABSL_ASSIGN_OR_RETURN(NamedTensors trained,
                        train(std::move(program), session, options.training));
  if (!launch.isFirst())
    return absl::OkStatus();

  // With the frozen weights too, the output can be another run's --weights.
  ABSL_ASSIGN_OR_RETURN(NamedTensors others,
                        readWeights(*weights, [&](std::string_view name) {
                          return trained.contains(name);
                        }));
  trained.merge(others);
  return writeTrainedWeights(options.output, trained);
}

int main(int argc, char **argv) {
  CLI::App app("Trains a program from `headwater compile`.", "headwater-run");
  Options options;
  app.add_option("PROGRAM", options.program, "The .hwp file")->required();
  app.add_option("-o,--output", options.output,
                 "The .safetensors file for the trained weights")
      ->type_name("FILE")
      ->required();
  app.add_option("--weights", options.weights,
                 "The first weights [the .safetensors file beside PROGRAM]")
      ->type_name("FILE");
  addTrainingFlags(app, options.training);
  return runTool(app, argc, argv, [&] { return run(options); });
}
