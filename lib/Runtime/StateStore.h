// The weights and optimizer state of a session, which all variants share.

#ifndef HEADWATER_LIB_RUNTIME_STATESTORE_H
#define HEADWATER_LIB_RUNTIME_STATESTORE_H

#include "Verifier.h"

#include "headwater/Runtime/Device.h"

namespace headwater {

/// Tensors in one allocation, since a GPU rounds each allocation up to 2 MiB.
struct Slab {
  std::unique_ptr<Memory> memory;
  std::vector<DevicePointer> addresses;

  static absl::StatusOr<Slab> allocate(Device &device,
                                       std::span<const int64_t> sizes);
};

class StateStore {
public:
  StateStore(Device &device, Rank rank, WeightLoader loadWeight, bool borrows)
      : device(device), rank(rank), loadWeight(std::move(loadWeight)),
        borrows(borrows) {}

  /// Lists those of a variant's states that are new, but for derived ones.
  absl::Status add(const format::Variant &variant);

  /// Gives memory and a first value to each state that has none.
  absl::Status place();

  DevicePointer getAddress(std::string_view name) const {
    return slots.find(name)->second.address;
  }

  /// What this rank holds of a verified state.
  StateInfo describe(const format::State &state) const;
  int64_t getSize(const format::State &state) const;

  /// Changes whenever a state moves to another address.
  uint64_t getLayoutVersion() const { return layoutVersion; }

  /// The size of the weights that are used where the caller keeps them.
  int64_t getBorrowedBytes() const;

  std::vector<StateInfo> describe() const;
  absl::StatusOr<StateInfo> describe(std::string_view name);
  absl::Status bind(const NamedTensors &values);
  absl::StatusOr<Tensor> read(std::string_view name);
  absl::Status write(std::string_view name, const Tensor &value);

private:
  struct Slot {
    const format::State *state = nullptr;
    bool updated = false;
    bool isPlaced = false;
    DevicePointer address = 0;
    /// The caller's tensor, while `address` points into it.
    std::optional<Tensor> borrowed;
  };

  absl::StatusOr<Slot *> find(std::string_view name);
  absl::StatusOr<Tensor> load(const format::State &state);
  /// Checks that a variant agrees with earlier ones about a state.
  absl::Status share(Slot &slot, const format::State &state);
  /// Gives memory that may be written to a state that is borrowed or has none.
  absl::Status makeWritable(Slot &slot);

  Device &device;
  Rank rank;
  WeightLoader loadWeight;
  bool borrows;
  std::map<std::string_view, Slot> slots;
  /// The slots in the order of the program.
  std::vector<Slot *> order;
  bool arePlaced = true;
  std::vector<std::unique_ptr<Memory>> memories;
  uint64_t layoutVersion = 0;
};

inline DevicePointer getAddress(const Tensor &tensor) {
  return reinterpret_cast<DevicePointer>(tensor.getBytes().data());
}

} // namespace headwater

#endif // HEADWATER_LIB_RUNTIME_STATESTORE_H
