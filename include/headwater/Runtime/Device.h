// What the executor asks of a device. Each device is a shared library that lies
// next to the runtime's, is loaded on first use, and exports a Backend.

#ifndef HEADWATER_RUNTIME_DEVICE_H
#define HEADWATER_RUNTIME_DEVICE_H

#include "headwater/Runtime/Command.h"
#include "headwater/Runtime/Program_generated.h"
#include "headwater/Runtime/Session.h"

#include <algorithm>

namespace headwater {

/// Memory starts on this boundary.
inline constexpr int64_t kBufferAlignment = 256;

/// This many bytes past the end of any Memory can be read.
inline constexpr int64_t kOverreadBytes = 64;

/// Rounds a size up to a multiple.
constexpr int64_t alignTo(int64_t size, int64_t multiple = kBufferAlignment) {
  return (size + multiple - 1) / multiple * multiple;
}

/// A size as a message shows it: "1.5 GiB".
std::string formatBytes(int64_t bytes);

/// The bytes that a device's Memory objects hold between them.
struct MemoryUsage {
  int64_t current = 0;
  int64_t peak = 0;
};

/// Uninitialized device memory, which is freed with this object.
class Memory {
public:
  Memory(const Memory &) = delete;
  Memory &operator=(const Memory &) = delete;
  virtual ~Memory() { usage.current -= size; }

  DevicePointer getAddress() const { return address; }
  int64_t getSize() const { return size; }

protected:
  Memory(MemoryUsage &usage, DevicePointer address)
      : usage(usage), address(address) {}

  void setSize(int64_t bytes) {
    usage.current += bytes - size;
    usage.peak = std::max(usage.peak, usage.current);
    size = bytes;
  }

private:
  MemoryUsage &usage;
  DevicePointer address;
  int64_t size = 0;
};

/// Memory that grows without moving, so that bound commands stay valid.
class Arena : public Memory {
public:
  /// Makes it at least `bytes` long, and keeps its contents.
  virtual absl::Status grow(int64_t bytes) = 0;

  /// Gives back all memory, but keeps the address.
  virtual void release() = 0;

protected:
  using Memory::Memory;
};

struct Measurement {
  /// The library that did the work; empty for a generated kernel.
  std::string library;
  double milliseconds;
};

/// The commands of a segment, ready to run any number of times.
class Executable {
public:
  virtual ~Executable() = default;

  /// Says what a profiler should call each command.
  virtual void setLabels(std::vector<std::string_view> labels) {}

  /// Queues the commands.
  virtual absl::Status run() = 0;

  /// Runs the commands once, and times each.
  virtual absl::StatusOr<std::vector<Measurement>> profile() = 0;
};

/// The kernels of one variant, loaded on a device.
class Module {
public:
  virtual ~Module() = default;

  /// Chooses library plans. It changes no operand that holds a value.
  virtual absl::StatusOr<std::unique_ptr<Executable>>
  prepare(std::vector<BoundCommand> commands) = 0;
};

/// One queue of work, used by one thread at a time. It must outlive what it
/// returns. Lack of memory is a ResourceExhausted error.
class Device {
public:
  virtual ~Device() = default;

  /// Must precede other uses of the device, and of what it returned, by a
  /// thread that may not be the last one to have used it.
  virtual void makeCurrent() {}

  /// Whether device pointers are host pointers.
  virtual bool sharesHostMemory() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Memory>> allocate(int64_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Arena>> createArena() = 0;
  virtual int64_t getFreeBytes() = 0;
  const MemoryUsage &getUsage() const { return usage; }

  /// The error for failing to get `bytes` more memory.
  absl::Status outOfMemory(int64_t bytes);

  /// Queues a copy. `source` may be reused at once.
  virtual absl::Status write(DevicePointer target,
                             std::span<const std::byte> source) = 0;
  /// As Session::prefetch, and like it safe to call from another thread.
  virtual Tensor prefetch(DType dtype, std::vector<int64_t> shape,
                          const FillTensor &fill) {
    Tensor tensor(dtype, std::move(shape));
    fill(tensor);
    return tensor;
  }
  /// Queues a copy. `target` is filled by the end of the next `synchronize`.
  virtual absl::Status read(std::span<std::byte> target,
                            DevicePointer source) = 0;
  virtual absl::Status zero(DevicePointer target, int64_t bytes) = 0;
  /// Queues a copy between any two places, neither of which may be reused until
  /// it is done.
  virtual absl::Status copy(const Transfer &transfer) = 0;
  /// Makes later work wait for what is queued on a stream of the caller's, and
  /// the reverse.
  virtual absl::Status follow(void *stream) { return absl::OkStatus(); }
  virtual absl::Status precede(void *stream) { return absl::OkStatus(); }
  /// Waits for all queued work.
  virtual absl::Status synchronize() = 0;

  /// Queues a whole collective, from its start to its end.
  virtual absl::Status exchange(const BoundCollective &collective) = 0;

  /// Loads the images of a verified variant, which outlives the result.
  virtual absl::StatusOr<std::unique_ptr<Module>>
  load(const format::Variant &variant) = 0;

protected:
  MemoryUsage usage;
};

/// A kind of device.
class Backend {
public:
  virtual ~Backend() = default;

  /// Describes the device, or says why it cannot be used and what to do.
  virtual absl::StatusOr<DeviceInfo> probe() = 0;

  /// Lists what the device depends on, whether or not `probe` succeeds.
  virtual std::vector<Diagnosis> diagnose() = 0;

  /// Whether the device runs code that needs one of Program.features.
  virtual bool supports(std::string_view feature) = 0;

  /// See `warmUpDevice`.
  virtual void warmUp(const std::stop_token &stop, int gpu) {}

  /// Only called once `probe` has succeeded.
  virtual absl::StatusOr<std::unique_ptr<Device>> open(const Group &group) = 0;
};

/// Loads libheadwater-cpu.so, libheadwater-cuda.so or libheadwater-emulated.so.
absl::StatusOr<Backend *> loadBackend(Target target);

} // namespace headwater

/// What a device's library defines. The result lives as long as the process.
extern "C" [[gnu::visibility("default")]] headwater::Backend *
headwaterGetBackend();

#endif // HEADWATER_RUNTIME_DEVICE_H
