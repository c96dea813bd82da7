// What the C API's handles are, and how its values become the runtime's.

#ifndef HEADWATER_LIB_RUNTIME_C_HANDLES_H
#define HEADWATER_LIB_RUNTIME_C_HANDLES_H

#include "headwater/Runtime/Session.h"
#include "headwater/headwater.h"

#include <absl/functional/function_ref.h>

// NOLINTBEGIN(readability-identifier-naming)
struct headwater_error {
  headwater_code code;
  std::string message;
};

struct headwater_session {
  /// Makes these the list that the caller sees.
  headwater_tensors
  publish(std::vector<std::pair<std::string, headwater::Tensor>> tensors);
  headwater_tensors publish(const headwater::NamedTensors &tensors) {
    return publish(decltype(published)(tensors.begin(), tensors.end()));
  }

  /// What the file of weights has beside the program's, such as the scale of an
  /// adapter.
  headwater::NamedTensors otherWeights;
  std::unique_ptr<headwater::Session> runtime;
  uint64_t steps = 0;
  /// What the sums over micro-batches hold.
  enum class Sums : uint8_t { Zero, Partial, Complete } sums = Sums::Zero;

  std::vector<std::pair<std::string, headwater::Tensor>> published;
  std::vector<headwater_tensor> views;
};
// NOLINTEND(readability-identifier-naming)

namespace headwater::capi {

/// Runs `body` unless one of `required` is null, and lets no exception out.
headwater_error *attempt(std::initializer_list<const void *> required,
                         absl::FunctionRef<absl::Status()> body);

/// Views of the caller's tensors, once they are found well formed.
absl::StatusOr<Tensor> unwrap(const headwater_tensor &tensor);
absl::StatusOr<NamedTensors> unwrap(headwater_tensors tensors);

absl::StatusOr<Group> unwrap(const headwater_group &group);

/// Host tensors, in the types that an entry takes. A batch's share is 1 unless
/// it says otherwise.
absl::StatusOr<NamedTensors> unwrapInputs(const Session &session,
                                          std::string_view entry,
                                          headwater_tensors tensors);

} // namespace headwater::capi

#endif // HEADWATER_LIB_RUNTIME_C_HANDLES_H
