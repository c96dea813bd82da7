// Loads, reads and writes the tensors that outlive a call.

#include "StateStore.h"

#include "headwater/Runtime/IO/Convert.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

using namespace headwater;
using namespace headwater::format;

StateInfo StateStore::describe(const State &state) const {
  StateInfo info{.name = std::string(text(state.name())),
                 .kind = state.kind(),
                 .dtype = state.dtype(),
                 .shape = getShape(state),
                 .sharded = state.sharded()};
  info.total = Tensor(info.dtype, info.shape, nullptr).getNumElements();
  info.shard = (info.sharded ? rank : Rank()).getShard(info.total);
  if (info.sharded)
    info.shape = {info.shard.length};
  return info;
}

int64_t StateStore::getSize(const State &state) const {
  return describe(state).shard.length * int64_t(getByteWidth(state.dtype()));
}

absl::StatusOr<Slab> Slab::allocate(Device &device,
                                    std::span<const int64_t> sizes) {
  Slab slab;
  int64_t total = 0;
  for (int64_t size : sizes)
    if (__builtin_add_overflow(total, alignTo(size), &total))
      return damagedProgram("its tensors are too large");
  ABSL_ASSIGN_OR_RETURN(slab.memory, device.allocate(total));
  DevicePointer address = slab.memory->getAddress();
  for (int64_t size : sizes) {
    slab.addresses.push_back(address);
    address += alignTo(size);
  }
  return slab;
}

static absl::Status checkType(const StateInfo &state, const Tensor &value) {
  if (value.getDType() == state.dtype && value.getShape() == state.shape)
    return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format(
      "'{}' is {}, but the program needs {}[{}]", state.name, value.describe(),
      getName(state.dtype), fmt::join(state.shape, ", ")));
}

/// Whether a tensor is aligned, and an over-read stays in its last page.
static bool canUseInPlace(const Tensor &tensor) {
  constexpr int64_t kPageSize = 4096;
  std::span<std::byte> bytes = tensor.getBytes();
  auto begin = reinterpret_cast<intptr_t>(bytes.data());
  int64_t end = begin + std::ssize(bytes);
  return !bytes.empty() && begin % kBufferAlignment == 0 &&
         alignTo(end, kPageSize) - end >= kOverreadBytes;
}

absl::StatusOr<Tensor> StateStore::load(const State &state) {
  if (!loadWeight)
    return absl::InvalidArgumentError(
        fmt::format("weight '{}' is missing", text(state.name())));
  ABSL_ASSIGN_OR_RETURN(Tensor value, loadWeight(text(state.name())));
  // That is how an .npz file holds such a weight.
  if (describe(state).dtype == DType::BF16 && value.getDType() == DType::F32) {
    ABSL_ASSIGN_OR_RETURN(
        value, convertTensor(value, DType::BF16, text(state.name())));
  }
  ABSL_RETURN_IF_ERROR(checkType(describe(state), value));
  return value;
}

absl::Status StateStore::makeWritable(Slot &slot) {
  if (slot.isPlaced && !slot.borrowed)
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(auto memory, device.allocate(getSize(*slot.state)));
  if (slot.borrowed)
    ABSL_RETURN_IF_ERROR(
        device.write(memory->getAddress(), slot.borrowed->getBytes()));
  slot.address = memory->getAddress();
  slot.isPlaced = true;
  slot.borrowed.reset();
  memories.push_back(std::move(memory));
  ++layoutVersion;
  return absl::OkStatus();
}

absl::Status StateStore::share(Slot &slot, const State &state) {
  if (slot.state->kind() != state.kind() ||
      slot.state->dtype() != state.dtype() ||
      slot.state->sharded() != state.sharded() ||
      getShape(*slot.state) != getShape(state))
    return damagedProgram(
        fmt::format("its variants disagree about '{}'", text(state.name())));
  slot.updated |= state.updated();
  return slot.updated && slot.isPlaced ? makeWritable(slot) : absl::OkStatus();
}

absl::Status StateStore::add(const Variant &variant) {
  for (const State *state : items(variant.states())) {
    if (state->kind() == StateKind::Derived)
      continue;
    auto [slot, isNew] =
        slots.try_emplace(text(state->name()), Slot{state, state->updated()});
    if (!isNew) {
      ABSL_RETURN_IF_ERROR(share(slot->second, *state));
      continue;
    }
    order.push_back(&slot->second);
    arePlaced = false;
  }
  return absl::OkStatus();
}

absl::Status StateStore::place() {
  if (arePlaced)
    return absl::OkStatus();
  // A weight that may be used in place is loaded before its room is counted.
  // The others are loaded one at a time, to need little host memory.
  std::vector<Slot> added;
  std::vector<int64_t> sizes;
  for (const Slot *missing : order) {
    if (missing->isPlaced)
      continue;
    Slot &slot = added.emplace_back(*missing);
    if (slot.state->kind() == StateKind::Weight && !slot.updated && borrows &&
        device.sharesHostMemory()) {
      ABSL_ASSIGN_OR_RETURN(slot.borrowed, load(*slot.state));
    }
    bool inPlace = slot.borrowed && canUseInPlace(*slot.borrowed);
    sizes.push_back(inPlace ? 0 : getSize(*slot.state));
  }

  ABSL_ASSIGN_OR_RETURN(Slab slab, Slab::allocate(device, sizes));
  for (size_t i = 0; i < added.size(); ++i) {
    Slot &slot = added[i];
    slot.address = slab.addresses[i];
    slot.isPlaced = true;
    if (slot.state->kind() != StateKind::Weight) {
      ABSL_RETURN_IF_ERROR(device.zero(slot.address, sizes[i]));
    } else if (!slot.borrowed) {
      ABSL_ASSIGN_OR_RETURN(Tensor value, load(*slot.state));
      ABSL_RETURN_IF_ERROR(device.write(slot.address, value.getBytes()));
    } else if (canUseInPlace(*slot.borrowed)) {
      slot.address = ::getAddress(*slot.borrowed);
    } else {
      ABSL_RETURN_IF_ERROR(
          device.write(slot.address, slot.borrowed->getBytes()));
      slot.borrowed.reset();
    }
  }

  memories.push_back(std::move(slab.memory));
  for (const Slot &slot : added)
    slots[text(slot.state->name())] = slot;
  arePlaced = true;
  return device.synchronize();
}

int64_t StateStore::getBorrowedBytes() const {
  int64_t bytes = 0;
  for (const Slot *slot : order)
    if (slot->borrowed)
      bytes += getSize(*slot->state);
  return bytes;
}

std::vector<StateInfo> StateStore::describe() const {
  std::vector<StateInfo> states;
  for (const Slot *slot : order)
    states.emplace_back(describe(*slot->state)).updated = slot->updated;
  return states;
}

absl::StatusOr<StateStore::Slot *> StateStore::find(std::string_view name) {
  auto slot = slots.find(name);
  if (slot == slots.end())
    return absl::NotFoundError(fmt::format(
        "the program has no weight or optimizer state named '{}'", name));
  return &slot->second;
}

absl::StatusOr<StateInfo> StateStore::describe(std::string_view name) {
  ABSL_ASSIGN_OR_RETURN(Slot * slot, find(name));
  StateInfo info = describe(*slot->state);
  info.updated = slot->updated;
  return info;
}

absl::Status StateStore::bind(const NamedTensors &values) {
  std::vector<std::pair<Slot *, DevicePointer>> bindings;
  for (const auto &[name, value] : values) {
    ABSL_ASSIGN_OR_RETURN(Slot * slot, find(name));
    ABSL_RETURN_IF_ERROR(checkType(describe(*slot->state), value));
    if (::getAddress(value) % kBoundAlignment != 0)
      return absl::InvalidArgumentError(fmt::format(
          "the memory for '{}' does not start on a {}-byte boundary", name,
          kBoundAlignment));
    bindings.emplace_back(slot, ::getAddress(value));
  }
  for (auto [slot, address] : bindings) {
    if (slot->isPlaced && slot->address != address)
      ++layoutVersion;
    *slot = {slot->state, slot->updated, /*isPlaced=*/true, address};
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> StateStore::read(std::string_view name) {
  ABSL_ASSIGN_OR_RETURN(Slot * slot, find(name));
  if (!slot->isPlaced)
    ABSL_RETURN_IF_ERROR(place());
  Tensor value(slot->state->dtype(), describe(*slot->state).shape);
  ABSL_RETURN_IF_ERROR(device.read(value.getBytes(), slot->address));
  ABSL_RETURN_IF_ERROR(device.synchronize());
  return value;
}

absl::Status StateStore::write(std::string_view name, const Tensor &value) {
  ABSL_ASSIGN_OR_RETURN(Slot * slot, find(name));
  ABSL_RETURN_IF_ERROR(checkType(describe(*slot->state), value));
  ABSL_RETURN_IF_ERROR(makeWritable(*slot));
  ABSL_RETURN_IF_ERROR(device.write(slot->address, value.getBytes()));
  return device.synchronize();
}
