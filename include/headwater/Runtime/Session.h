// A program loaded on a device, with its state.

#ifndef HEADWATER_RUNTIME_SESSION_H
#define HEADWATER_RUNTIME_SESSION_H

#include "headwater/Runtime/DeviceInfo.h"
#include "headwater/Runtime/Entries.h"
#include "headwater/Runtime/Group.h"
#include "headwater/Runtime/Tensor.h"

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headwater {

/// Gives the first value of a weight.
using WeightLoader = std::function<absl::StatusOr<Tensor>(std::string_view)>;

struct SessionOptions {
  uint64_t seed = 0;
  WeightLoader loadWeight;
  /// Whether a CPU may go on reading a fixed weight where it was loaded, which
  /// may be in a mapped file.
  bool borrowWeights = true;
  /// Compiles further variants when the guards of all known ones have failed.
  std::function<absl::StatusOr<ProgramBytes>()> compileFallback;
  /// Whether a state gets its memory only when it is first needed, so that
  /// `bindStates` can supply it instead.
  bool deferStates = false;
  Group group;
};

/// The time that one command takes when it runs alone.
struct CommandTiming {
  /// "kernel", "matmul", "attention", "convolution" or "collective".
  std::string kind;
  /// The kernel's name, or the library and the sizes that it was given.
  std::string name;
  std::string label;
  double milliseconds;
  /// The least that it must read, write and compute.
  int64_t bytes;
  int64_t flops;
};

/// What an entry takes.
struct InputInfo {
  std::string name;
  DType dtype;
  /// The extents that are fixed.
  std::vector<std::optional<int64_t>> shape;
};

/// A weight or a piece of optimizer state.
struct StateInfo {
  std::string name;
  format::StateKind kind;
  DType dtype;
  std::vector<int64_t> shape;
  /// Whether some entry writes it.
  bool updated;
  /// Whether this rank holds only `shard` of the `total` elements, as a vector.
  bool sharded;
  Shard shard;
  int64_t total;
};

/// A copy between any two places on the host or the device.
struct Transfer {
  void *target;
  const void *source;
  int64_t bytes;
};

/// The boundary on which memory for `Session::bindStates` starts.
inline constexpr int64_t kBoundAlignment = 64;

/// Writes all the elements of a tensor.
using FillTensor = std::function<void(const Tensor &)>;

class Session {
public:
  /// Verifies the program, opens its device, and loads the weights.
  static absl::StatusOr<std::unique_ptr<Session>>
  create(ProgramBytes program, SessionOptions options);
  ~Session();

  /// The names of an entry's inputs.
  std::vector<std::string> getInputNames(std::string_view entry) const;
  /// Those of a backward pass include what the last forward pass saved.
  std::vector<InputInfo> getInputs(std::string_view entry) const;
  bool hasEntry(std::string_view entry) const;

  /// Whether the inputs' types and shapes suit an entry. Nothing runs.
  bool takesShapes(std::string_view entry, const NamedTensors &inputs) const;

  /// Runs an entry and waits for its outputs. Inputs that it does not take are
  /// ignored; a missing or ill-formed one is an error that names it. "backward"
  /// belongs to the last call of "forward", whose random numbers it draws.
  absl::StatusOr<NamedTensors> call(std::string_view entry,
                                    const NamedTensors &inputs);

  /// An input for a later call, which must not change once `fill` has written
  /// it. Another thread may call this while an entry runs, and the input then
  /// goes to the GPU meanwhile.
  Tensor prefetch(DType dtype, std::vector<int64_t> shape,
                  const FillTensor &fill);

  /// Like `call`, but times each command.
  absl::StatusOr<std::vector<CommandTiming>>
  profile(std::string_view entry, const NamedTensors &inputs);

  /// The names of the states of one kind that some entry updates.
  std::vector<std::string> getUpdatedStates(format::StateKind kind) const;
  absl::StatusOr<Tensor> readState(std::string_view name);
  absl::Status writeState(std::string_view name, const Tensor &value);
  std::vector<StateInfo> getStates() const;
  /// The sorted names of those that an entry reads or writes, in any variant.
  std::vector<std::string> getUsedStates(std::string_view entry) const;
  absl::StatusOr<StateInfo> getState(std::string_view name) const;

  /// The calls made so far, on which dropout's masks depend. A checkpoint
  /// restores it.
  uint64_t getCallCount() const;
  void setCallCount(uint64_t count);
  uint64_t getSeed() const;
  void setSeed(uint64_t seed);

  /// The most device memory held so far: state, arena and workspaces.
  int64_t getPeakBytes() const;

  //===--------------------------------------------------------------------===//
  // Ranks
  //===--------------------------------------------------------------------===//

  Rank getRank() const;

  /// Every rank must call these at the same point. The first adds up the ranks'
  /// values, and the second gives each the first error that any has.
  absl::Status sumOverRanks(std::span<double> values);
  absl::Status agreeOn(const absl::Status &status);

  /// Whether `agreeOn` has given this error to several ranks.
  static bool isAgreed(const absl::Status &status);

  /// Fails with `otherwise` on all ranks, unless all give the same text.
  absl::Status requireSame(std::string_view text, std::string_view otherwise);

  //===--------------------------------------------------------------------===//
  // Sharing the device with the caller
  //===--------------------------------------------------------------------===//

  /// Keeps the states where `values` lie, in the device's memory, which must
  /// outlive its use. If one does not fit, none is bound.
  absl::Status bindStates(const NamedTensors &values);

  /// Says that bound weights were written from outside, so that their working
  /// copies are made again.
  void markWeightsChanged();

  /// From now on, the session's work waits for what is queued on this CUDA
  /// stream, and what is queued there later waits for the session's.
  void setStream(void *stream);

  /// Queues an entry, on inputs that lie on the host or the device. The outputs
  /// lie on the device, until the next call. Bad data that only a kernel can
  /// notice is reported by `wait`, or else by the next call.
  ///
  /// "forward" keeps what it saves in the frame of the given number, until it
  /// next runs there. "backward" finds it in that frame, any number of times.
  absl::StatusOr<NamedTensors> launch(std::string_view entry,
                                      NamedTensors inputs, int64_t frame = 0);
  absl::Status copy(std::span<const Transfer> transfers);
  absl::Status wait();

  /// Gives back the memory of temporaries and of all frames but `kept`.
  absl::Status releaseMemory(std::span<const int64_t> kept = {});

private:
  struct Impl;
  explicit Session(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl;
};

} // namespace headwater

#endif // HEADWATER_RUNTIME_SESSION_H
