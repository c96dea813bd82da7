// The devices that this machine has.

#ifndef HEADWATER_RUNTIME_DEVICEINFO_H
#define HEADWATER_RUNTIME_DEVICEINFO_H

#include "headwater/Runtime/Types_generated.h"

#include <absl/status/statusor.h>

#include <stop_token>
#include <string>
#include <vector>

namespace headwater {

using format::Target;

/// What the compiler needs to know about a device.
struct DeviceInfo {
  Target target;
  /// For people: "NVIDIA H100 80GB HBM3", or "CPU, 2 threads".
  std::string name;
  /// As in Program.features.
  std::vector<std::string> features;
};

/// Describes the device, or says why it cannot be used and what to do.
absl::StatusOr<DeviceInfo> probeDevice(Target target);

/// Does the slow part of opening a device, which another thread can do while a
/// program is compiled. `gpu` is as in Group. Errors are left to the session.
void warmUpDevice(const std::stop_token &stop, Target target, int gpu);

/// One thing that a device depends on, as `headwater doctor` shows it.
struct Diagnosis {
  /// Such as "driver" or "cuDNN".
  std::string component;
  /// Its version and where it was found; or what is wrong, and what to do.
  absl::StatusOr<std::string> finding;
  /// Whether only a job of several ranks needs it.
  bool isForRanks = false;
};

std::vector<Diagnosis> diagnoseDevice(Target target);

} // namespace headwater

#endif // HEADWATER_RUNTIME_DEVICEINFO_H
