// Runs a segment: by direct launches at first, since many shapes are met only
// once, and from the third time on as a captured CUDA graph. Collectives cut it
// into several, and stay outside: NCCL wants all ranks to capture and replay
// together, which those whose batches differ in size do not.

#include "CudaModule.h"

#include "headwater/Runtime/Format.h"

#include <absl/status/status_macros.h>
#include <absl/strings/match.h>
#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

using namespace headwater;
using namespace headwater::cuda;

namespace {
class CudaExecutable : public Executable {
public:
  CudaExecutable(Context &context, std::vector<Step> steps)
      : context(context), driver(context.driver), steps(std::move(steps)) {
    for (size_t i = 0; i < this->steps.size(); ++i) {
      if (i == 0 ||
          this->steps[i].isCapturable != this->steps[i - 1].isCapturable)
        pieces.push_back({i});
      pieces.back().end = i + 1;
    }
  }

  void setLabels(std::vector<std::string_view> given) override {
    labels.assign(given.begin(), given.end());
  }

  absl::Status run() override {
    for (const Piece &piece : pieces)
      ABSL_RETURN_IF_ERROR(piece.graph ? launch(piece) : enqueue(piece));
    if (++runs != 2 || !usesGraphs())
      return absl::OkStatus();
    // The GPU is busy meanwhile.
    for (Piece &piece : pieces)
      if (steps[piece.begin].isCapturable)
        ABSL_RETURN_IF_ERROR(capture(piece));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Measurement>> profile() override {
    // The host gets a head start, so that no step is charged with its launch.
    constexpr int64_t headStart = 1 << 22;
    ABSL_ASSIGN_OR_RETURN(Step pause,
                          context.prepareBuiltin("pause", {1}, headStart));
    // Steps that do nothing show what the timing itself takes.
    constexpr size_t idleSteps = 8;
    std::vector<Step> timed = {pause};
    timed.insert(timed.end(), steps.begin(), steps.end());
    timed.insert(timed.end(), idleSteps, {"", [] { return absl::OkStatus(); }});
    ABSL_ASSIGN_OR_RETURN(std::vector<float> times, context.time(timed));
    float overhead = *std::min_element(times.end() - idleSteps, times.end());

    std::vector<Measurement> measurements;
    for (size_t i = 0; i < steps.size(); ++i)
      measurements.push_back(
          {steps[i].library, std::max(times[i + 1] - overhead, 0.0F)});
    return measurements;
  }

private:
  /// Adjacent steps, of which all or none can be captured.
  struct Piece {
    size_t begin = 0, end = 0;
    Owned<CUgraphExec> graph;
  };

  static bool usesGraphs() {
    const char *value = std::getenv("HEADWATER_CUDA_GRAPHS");
    return !value || std::string_view(value) != "0";
  }

  absl::Status launch(const Piece &piece) const {
    return driver.check(
        driver.cuGraphLaunch(piece.graph.get(), context.getStream()),
        "launch a graph");
  }

  absl::Status enqueue(const Piece &piece) const {
    for (size_t i = piece.begin; i < piece.end; ++i) {
      nvtxRangePushA(i < labels.size() ? labels[i].c_str() : "");
      absl::Status status = steps[i].enqueue();
      nvtxRangePop();
      ABSL_RETURN_IF_ERROR(status);
    }
    return absl::OkStatus();
  }

  absl::Status capture(Piece &piece) {
    CUstream stream = context.getStream();
    ABSL_RETURN_IF_ERROR(driver.check(
        driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED),
        "begin a graph"));
    context.isCapturing = true;
    absl::Status status = enqueue(piece);
    context.isCapturing = false;
    CUgraph captured = nullptr;
    status.Update(driver.check(driver.cuStreamEndCapture(stream, &captured),
                               "capture a graph"));
    Owned<CUgraph> owner(captured, driver.cuGraphDestroy);
    ABSL_RETURN_IF_ERROR(status);

    CUgraphExec instance = nullptr;
    ABSL_RETURN_IF_ERROR(
        driver.check(driver.cuGraphInstantiateWithFlags(&instance, captured, 0),
                     "instantiate a graph"));
    piece.graph.reset(instance, driver.cuGraphExecDestroy);
    return absl::OkStatus();
  }

  Context &context;
  const Driver &driver;
  std::vector<Step> steps;
  std::vector<std::string> labels;
  std::vector<Piece> pieces;
  uint64_t runs = 0;
};
} // namespace

absl::Status CudaModule::load(const format::Variant &variant) {
  context.isDeterministic |= variant.deterministic();
  auto getPtx = [&](size_t image) {
    const auto &data = items(variant.images()->Get(image)->data());
    return std::string_view(reinterpret_cast<const char *>(data.data()),
                            data.size());
  };
  images.resize(items(variant.images()).size());
  context.parallelFor(images.size(), [&](size_t i) {
    images[i] = context.loadModule(getPtx(i));
  });
  for (const auto &image : images)
    ABSL_RETURN_IF_ERROR(image.status());
  for (const format::Kernel *kernel : items(variant.kernels())) {
    std::string_view name = text(kernel->name());
    ABSL_ASSIGN_OR_RETURN(
        CUfunction function,
        context.getFunction(*images[kernel->image()], std::string(name)));
    kernels.push_back(
        {name, function, kernel->threads(),
         absl::StrContains(getPtx(kernel->image()), "griddepcontrol.wait")});
  }
  return absl::OkStatus();
}

absl::StatusOr<Step> CudaModule::prepareStep(BoundCommand command) {
  if (const auto *matmul = std::get_if<BoundMatmul>(&command))
    return matmuls.prepare(*matmul);
  if (const auto *attention = std::get_if<BoundAttention>(&command))
    return attentions.prepare(*attention);
  if (const auto *convolution = std::get_if<BoundConvolution>(&command))
    return convolutions.prepare(*convolution);
  auto communicate = [this](auto op) {
    return Step{"NCCL", [this, op] { return nccl.enqueue(op); },
                /*isCapturable=*/false};
  };
  if (const auto *collective = std::get_if<BoundCollective>(&command))
    return communicate(*collective);
  if (const auto *wait = std::get_if<BoundWait>(&command))
    return communicate(*wait);

  return Step{
      "", [this, launch = std::get<BoundLaunch>(std::move(command))] {
        const Kernel &kernel = kernels[launch.kernel];
        absl::Status status =
            context.launch(kernel.function, {launch.blocks}, kernel.threads,
                           {std::as_bytes(std::span(launch.words))},
                           kernel.waits && context.isCapturing);
        if (status.ok())
          return status;
        return absl::Status(status.code(), fmt::format("{}: {}", kernel.name,
                                                       status.message()));
      }};
}

absl::StatusOr<std::unique_ptr<Executable>>
CudaModule::prepare(std::vector<BoundCommand> commands) {
  ABSL_RETURN_IF_ERROR(attentions.buildPlans(commands));
  ABSL_RETURN_IF_ERROR(convolutions.buildPlans(commands));
  std::vector<Step> steps;
  for (BoundCommand &command : commands) {
    ABSL_ASSIGN_OR_RETURN(steps.emplace_back(),
                          prepareStep(std::move(command)));
  }
  return std::make_unique<CudaExecutable>(context, std::move(steps));
}
