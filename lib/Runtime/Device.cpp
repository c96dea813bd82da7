// Finds and loads the library of a device.

#include "headwater/Runtime/Device.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <dlfcn.h>
#include <filesystem>

using namespace headwater;

std::string headwater::formatBytes(int64_t bytes) {
  if (bytes < 1024)
    return fmt::format("{} bytes", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit)
    size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

absl::Status Device::outOfMemory(int64_t bytes) {
  return absl::ResourceExhaustedError(fmt::format(
      "out of {} memory: {} more is needed beside the {} already held, and {} "
      "is free",
      sharesHostMemory() ? "host" : "GPU", formatBytes(bytes),
      formatBytes(usage.current), formatBytes(getFreeBytes())));
}

static std::string_view getDeviceName(Target target) {
  switch (target) {
  case Target::Cpu:
    return "cpu";
  case Target::Cuda:
    return "cuda";
  case Target::Emulated:
    return "emulated";
  }
  return "unknown";
}

static std::filesystem::path getRuntimeFolder() {
  Dl_info info;
  if (!dladdr(reinterpret_cast<void *>(&getRuntimeFolder), &info))
    return {};
  return std::filesystem::path(info.dli_fname).parent_path();
}

absl::StatusOr<Backend *> headwater::loadBackend(Target target) {
  std::string_view name = getDeviceName(target);
  auto path = getRuntimeFolder() / fmt::format("libheadwater-{}.so", name);
  std::error_code error;
  if (!std::filesystem::exists(path, error))
    return absl::UnavailableError(fmt::format(
        "this build of Headwater has no {} device: {} is missing\nnote: {}",
        name, path.string(),
        target == Target::Cuda
            ? "rebuild where the CUDA and cuDNN headers can be found; see "
              "docs/runtime.md"
            : "use a full build instead of the GPU bundle"));

  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void *symbol = library ? dlsym(library, "headwaterGetBackend") : nullptr;
  if (!symbol)
    return absl::UnavailableError(
        fmt::format("cannot load the {} device: {}", name, dlerror()));
  return reinterpret_cast<decltype(&headwaterGetBackend)>(symbol)();
}

absl::StatusOr<DeviceInfo> headwater::probeDevice(Target target) {
  ABSL_ASSIGN_OR_RETURN(Backend * backend, loadBackend(target));
  return backend->probe();
}

void headwater::warmUpDevice(const std::stop_token &stop, Target target,
                             int gpu) {
  if (absl::StatusOr<Backend *> backend = loadBackend(target); backend.ok())
    (*backend)->warmUp(stop, gpu);
}

std::vector<Diagnosis> headwater::diagnoseDevice(Target target) {
  absl::StatusOr<Backend *> backend = loadBackend(target);
  if (!backend.ok())
    return {{"runtime", backend.status()}};
  return (*backend)->diagnose();
}
