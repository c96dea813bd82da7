// Opens the GPU, and launches and times kernels.

#include "Context.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <atomic>
#include <cmath>
#include <thread>

using namespace headwater;
using namespace headwater::cuda;

static constexpr char kBuiltinPtx[] = {
#embed "Kernels.ptx"
};

absl::StatusOr<Gpu> Gpu::find(int number) {
  ABSL_RETURN_IF_ERROR(loadDriver().status());
  const Driver &driver = *loadDriver();
  Gpu gpu{driver};
  int visible = 0;
  driver.cuDeviceGetCount(&visible);
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuDeviceGet(&gpu.device, number % std::max(visible, 1)),
      "find a GPU"));

  std::array<char, 256> name = {};
  int major = 0, minor = 0;
  size_t bytes = 0;
  driver.cuDeviceGetName(name.data(), name.size() - 1, gpu.device);
  driver.cuDeviceGetAttribute(
      &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu.device);
  driver.cuDeviceGetAttribute(
      &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu.device);
  driver.cuDeviceGetAttribute(
      &gpu.processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu.device);
  driver.cuDeviceTotalMem(&bytes, gpu.device);
  gpu.name = name.data();
  gpu.architecture = major * 10 + minor;
  gpu.memoryBytes = static_cast<int64_t>(bytes);
  if (gpu.architecture < 80)
    return absl::FailedPreconditionError(fmt::format(
        "the GPU is too old: {} is sm_{}\nnote: use an Ampere GPU (sm_80) or "
        "a newer one",
        gpu.name, gpu.architecture));
  return gpu;
}

absl::Status Context::open() {
  // The context is never released: making one takes a large part of a second.
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuDevicePrimaryCtxRetain(&primary, gpu.device), "open the GPU"));
  makeCurrent();
  CUstream created = nullptr;
  ABSL_RETURN_IF_ERROR(
      driver.check(driver.cuStreamCreate(&created, CU_STREAM_NON_BLOCKING),
                   "create a stream"));
  stream.reset(created, driver.cuStreamDestroy);
  ABSL_ASSIGN_OR_RETURN(workspace, device.createArena());
  return absl::OkStatus();
}

absl::Status Context::synchronize() const {
  Deadline deadline(group.rank, group.timeout);
  return driver.check(driver.cuStreamSynchronize(getStream()),
                      "run the program");
}

absl::StatusOr<Owned<CUevent>> Context::createEvent() const {
  CUevent event = nullptr;
  ABSL_RETURN_IF_ERROR(
      driver.check(driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING),
                   "create an event"));
  return Owned<CUevent>(event, driver.cuEventDestroy);
}

absl::Status Context::order(CUstream first, CUstream second) {
  if (!handover) {
    ABSL_ASSIGN_OR_RETURN(handover, createEvent());
  }
  ABSL_RETURN_IF_ERROR(driver.check(driver.cuEventRecord(handover.get(), first),
                                    "record an event"));
  return driver.check(driver.cuStreamWaitEvent(second, handover.get(), 0),
                      "wait for a stream");
}

void Context::parallelFor(size_t count,
                          absl::FunctionRef<void(size_t)> body) const {
  std::atomic<size_t> next = 0;
  auto work = [&] {
    makeCurrent();
    for (size_t i = next++; i < count; i = next++)
      body(i);
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 <
         std::min<size_t>(count, std::thread::hardware_concurrency()))
    helpers.emplace_back(work);
  work();
}

absl::Status Context::launch(CUfunction function, Grid grid, uint32_t threads,
                             Arguments arguments, bool startEarly,
                             uint32_t sharedBytes) const {
  if (grid.x > std::numeric_limits<int32_t>::max())
    return absl::InvalidArgumentError(
        fmt::format("a kernel needs {} blocks, more than a GPU can launch\n"
                    "note: use a smaller batch",
                    grid.x));
  if (grid.x == 0)
    return absl::OkStatus();
  size_t size = arguments.bytes.size();
  void *start = const_cast<std::byte *>(arguments.bytes.data());
  std::array<void *, 5> extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, start,
                                 CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                                 CU_LAUNCH_PARAM_END};
  std::array<CUlaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (startEarly)
    attributes[count++] = {
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value = {.programmaticStreamSerializationAllowed = 1}};
  if (grid.cluster > 1)
    attributes[count++] = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                           .value = {.clusterDim = {grid.cluster, 1, 1}}};
  CUlaunchConfig configuration = {.gridDimX = static_cast<unsigned>(grid.x),
                                  .gridDimY = static_cast<unsigned>(grid.y),
                                  .gridDimZ = 1,
                                  .blockDimX = threads,
                                  .blockDimY = 1,
                                  .blockDimZ = 1,
                                  .sharedMemBytes = sharedBytes,
                                  .hStream = getStream(),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  return driver.check(
      driver.cuLaunchKernelEx(&configuration, function,
                              arguments.isStruct ? &start : nullptr,
                              arguments.isStruct ? nullptr : extra.data()),
      "launch a kernel");
}

absl::StatusOr<Step>
Context::prepareLaunch(const std::string &name, Grid grid,
                       std::span<const std::byte> parameters) {
  if (!builtins) {
    ABSL_ASSIGN_OR_RETURN(builtins,
                          loadModule({kBuiltinPtx, sizeof(kBuiltinPtx)}));
  }
  ABSL_ASSIGN_OR_RETURN(CUfunction function, getFunction(builtins, name));
  return Step{"", [this, function, grid,
                   bytes = std::vector(parameters.begin(), parameters.end())] {
                return launch(function, grid, kBuiltinThreads,
                              {bytes, /*isStruct=*/true});
              }};
}

absl::StatusOr<std::vector<float>>
Context::time(std::span<const Step> steps) const {
  std::vector<Owned<CUevent>> events;
  for (size_t i = 0; i <= steps.size(); ++i) {
    CUevent event = nullptr;
    ABSL_RETURN_IF_ERROR(driver.check(
        driver.cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event"));
    events.emplace_back(event, driver.cuEventDestroy);
  }
  for (size_t i = 0; i <= steps.size(); ++i) {
    ABSL_RETURN_IF_ERROR(driver.check(
        driver.cuEventRecord(events[i].get(), getStream()), "record an event"));
    if (i < steps.size())
      ABSL_RETURN_IF_ERROR(steps[i].enqueue());
  }
  ABSL_RETURN_IF_ERROR(synchronize());

  std::vector<float> times(steps.size());
  for (size_t i = 0; i < steps.size(); ++i)
    ABSL_RETURN_IF_ERROR(
        driver.check(driver.cuEventElapsedTime(&times[i], events[i].get(),
                                               events[i + 1].get()),
                     "time a command"));
  return times;
}

absl::StatusOr<size_t> Context::findFastest(std::span<const Step> steps) const {
  constexpr int rounds = 3;
  // A heuristic knows each exact size, and a tuned choice only one nearby. So
  // that must win by more than noise.
  constexpr float leastGain = 1.03F;

  // The first launch of each loads its kernel, and weeds out those that fail.
  std::vector<size_t> working;
  for (size_t i = 0; i < steps.size(); ++i)
    if (steps[i].enqueue().ok())
      working.push_back(i);
  if (working.size() < 2)
    return working.empty() ? 0 : working.front();

  // Candidates take turns, so that a drifting clock favours none. An untimed
  // turn comes first, to keep the GPU from waiting for the host.
  std::vector<Step> turns;
  for (int round = 0; round <= rounds; ++round)
    for (size_t i : working)
      turns.push_back(steps[i]);
  ABSL_ASSIGN_OR_RETURN(std::vector<float> times, time(turns));
  std::vector<float> best(working.size(), INFINITY);
  for (size_t i = best.size(); i < turns.size(); ++i)
    best[i % best.size()] = std::min(best[i % best.size()], times[i]);

  auto winner = std::ranges::min_element(best);
  return working[*winner * leastGain > best.front() ? 0
                                                    : winner - best.begin()];
}

absl::StatusOr<Owned<cudnnHandle_t>> Context::openCudnn() const {
  ABSL_RETURN_IF_ERROR(loadCudnn().status());
  const Cudnn &cudnn = *loadCudnn();
  cudnnHandle_t created = nullptr;
  ABSL_RETURN_IF_ERROR(cudnn.check(cudnn.cudnnCreate(&created)));
  Owned<cudnnHandle_t> handle(created, cudnn.cudnnDestroy);
  ABSL_RETURN_IF_ERROR(cudnn.check(cudnn.cudnnSetStream(created, getStream())));
  return handle;
}

bool Context::isTuningOn() const {
  const char *setting = std::getenv("HEADWATER_AUTOTUNE");
  return !isDeterministic && (!setting || std::string_view(setting) != "0");
}

int64_t headwater::cuda::getNeighbourhood(int64_t size) {
  return std::lround(4 * std::log2(size));
}

Operand headwater::cuda::toOperand(const BoundView &view, DType dtype) {
  FloatType type = FloatType::F32;
  if (dtype != DType::F32)
    type = dtype == DType::F16 ? FloatType::F16 : FloatType::BF16;
  auto [first, second, third] = view.strides;
  return {view.address, {first, second, third}, type};
}

Step headwater::cuda::joinSteps(std::string library, std::vector<Step> steps) {
  return {std::move(library), [steps = std::move(steps)]() -> absl::Status {
            for (const Step &step : steps)
              ABSL_RETURN_IF_ERROR(step.enqueue());
            return absl::OkStatus();
          }};
}
