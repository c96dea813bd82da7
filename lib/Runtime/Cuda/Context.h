// The GPU, its stream and its workspace: what all parts of the device share.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_CONTEXT_H
#define HEADWATER_LIB_RUNTIME_CUDA_CONTEXT_H

#include "KernelParameters.h"
#include "Libraries.h"

#include "headwater/Runtime/Device.h"

#include <absl/functional/function_ref.h>

#include <map>

namespace headwater::cuda {

struct Gpu {
  const Driver &driver;
  CUdevice device = 0;
  std::string name;
  /// 90 for sm_90.
  int architecture = 0;
  int processors = 0;
  int64_t memoryBytes = 0;

  /// Counts through the visible GPUs, and round again.
  static absl::StatusOr<Gpu> find(int number = 0);
};

/// Owns a handle of the driver or of a library.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Queues the work of one command on the stream.
struct Step {
  /// As in Measurement.
  std::string library;
  std::function<absl::Status()> enqueue;
  /// Whether it may be part of a CUDA graph.
  bool isCapturable = true;
};

struct Grid {
  int64_t x = 1, y = 1;
  /// How many adjacent blocks run together, and see each other's memory.
  unsigned cluster = 1;
};

/// What a launch passes to its kernel.
struct Arguments {
  template <typename Struct>
  static Arguments of(const Struct &only) {
    return {std::as_bytes(std::span(&only, 1)), /*isStruct=*/true};
  }

  std::span<const std::byte> bytes;
  /// Whether these are one argument, rather than words. Only the driver knows
  /// where a widely aligned one lies.
  bool isStruct = false;
};

class Context {
public:
  Context(Gpu gpu, Group group, Device &device)
      : gpu(std::move(gpu)), group(std::move(group)), driver(this->gpu.driver),
        device(device) {}

  absl::Status open();
  void makeCurrent() const { driver.cuCtxSetCurrent(primary); }
  CUstream getStream() const { return stream.get(); }
  absl::Status synchronize() const;

  /// Makes later work on `second` wait for what is queued on `first`.
  absl::Status order(CUstream first, CUstream second);
  /// An event that only orders streams.
  absl::StatusOr<Owned<CUevent>> createEvent() const;

  /// Scratch for one command at a time.
  Arena &getWorkspace() const { return *workspace; }

  /// Calls `body` on each number below `count`, from several threads.
  void parallelFor(size_t count, absl::FunctionRef<void(size_t)> body) const;

  /// Has the driver compile PTX, unless the result is in the disk cache.
  absl::StatusOr<Owned<CUmodule>> loadModule(std::string_view ptx) const;
  absl::StatusOr<CUfunction> getFunction(const Owned<CUmodule> &module,
                                         const std::string &name) const;

  /// Compiles just one of the kernels in `ptx`, which must call no functions,
  /// and lets it have that much shared memory. Its name must be unique. The
  /// code is not relocatable, and only the driver caches it.
  absl::StatusOr<CUfunction>
  loadKernel(std::string_view ptx, const std::string &name, int sharedBytes);

  /// A kernel that itself waits for the one before it may `startEarly`.
  absl::Status launch(CUfunction function, Grid grid, uint32_t threads,
                      Arguments arguments, bool startEarly = false,
                      uint32_t sharedBytes = 0) const;

  /// Prepares a launch of one of Kernels.cu.
  template <typename Parameters>
  absl::StatusOr<Step> prepareBuiltin(const std::string &name, Grid grid,
                                      const Parameters &parameters) {
    return prepareLaunch(name, grid, std::as_bytes(std::span(&parameters, 1)));
  }

  /// Queues the steps, waits for them, and returns each one's milliseconds.
  absl::StatusOr<std::vector<float>> time(std::span<const Step> steps) const;

  /// Runs steps that do the same work, and returns the place of the fastest
  /// that does not fail. The first is preferred unless it loses by 3%.
  absl::StatusOr<size_t> findFastest(std::span<const Step> steps) const;

  /// A new handle of cuDNN, on the stream.
  absl::StatusOr<Owned<cudnnHandle_t>> openCudnn() const;

  /// Whether libraries' algorithms may be chosen by timing them.
  bool isTuningOn() const;

  /// Whether libraries must give the same bits in every run.
  bool isDeterministic = false;
  /// Whether what is queued goes into a graph.
  bool isCapturing = false;
  const Gpu gpu;
  const Group group;
  const Driver &driver;
  Device &device;

private:
  absl::StatusOr<Step> prepareLaunch(const std::string &name, Grid grid,
                                     std::span<const std::byte> parameters);

  CUcontext primary = nullptr;
  Owned<CUstream> stream;
  Owned<CUevent> handover;
  Owned<CUmodule> builtins;
  std::map<std::string, Owned<CUmodule>> kernels;
  std::unique_ptr<Arena> workspace;
};

/// Sizes within about a fifth of one another share a number, and so a choice.
int64_t getNeighbourhood(int64_t size);

/// A view as Kernels.cu takes it.
Operand toOperand(const BoundView &view, DType dtype);

/// One step that does the work of several, under the name of a library.
Step joinSteps(std::string library, std::vector<Step> steps);

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_CONTEXT_H
