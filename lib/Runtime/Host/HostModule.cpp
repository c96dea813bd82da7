// Maps a variant's images, and runs commands one after another.

#include "HostConvolution.h"
#include "HostMatmul.h"
#include "Winograd.h"

#include "headwater/Runtime/Format.h"
#include "headwater/Runtime/Host/HostDevice.h"
#include "headwater/Runtime/Host/Reference.h"

#include <absl/status/status_macros.h>

#include <chrono>
#include <cstring>
#include <malloc.h>
#include <sys/mman.h>

using namespace headwater;

namespace {
using Mapping = std::shared_ptr<std::byte>;

class HostExecutable : public Executable {
public:
  struct Step {
    std::string_view library;
    std::function<absl::Status()> run;
  };

  absl::Status run() override {
    for (const Step &step : steps)
      ABSL_RETURN_IF_ERROR(step.run());
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Measurement>> profile() override {
    std::vector<Measurement> measurements;
    for (const Step &step : steps) {
      auto start = std::chrono::steady_clock::now();
      ABSL_RETURN_IF_ERROR(step.run());
      std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      measurements.push_back({std::string(step.library), time.count()});
    }
    return measurements;
  }

  std::vector<Step> steps;
};

class HostModule : public Module {
public:
  HostModule(HostDevice &device, std::unique_ptr<Arena> workspace)
      : device(device), workspace(std::move(workspace)) {}

  absl::Status map(const format::Variant &variant);
  absl::StatusOr<std::unique_ptr<Executable>>
  prepare(std::vector<BoundCommand> commands) override;

private:
  using Step = HostExecutable::Step;

  absl::StatusOr<Step> prepareStep(BoundLaunch launch) {
    return Step{"", [this, launch = std::move(launch)] {
                  return device.launch(kernels[launch.kernel], launch);
                }};
  }

  absl::StatusOr<Step> prepareStep(const BoundMatmul &matmul) {
    ABSL_ASSIGN_OR_RETURN(auto run, prepareHostMatmul(matmul, *workspace));
    return Step{"oneDNN", [matmul, run = std::move(run)] {
                  absl::Status status = run();
                  runReferenceGelu(matmul);
                  return status;
                }};
  }

  absl::StatusOr<Step> prepareStep(BoundAttention attention) {
    return Step{"reference", [attention = std::move(attention)] {
                  runReference(attention);
                  return absl::OkStatus();
                }};
  }

  absl::StatusOr<Step> prepareStep(const BoundConvolution &convolution) {
    if (suitsWinograd(convolution)) {
      ABSL_ASSIGN_OR_RETURN(auto run, prepareWinograd(convolution, *workspace));
      return Step{"Winograd", std::move(run)};
    }
    auto run = prepareHostConvolution(convolution, *workspace);
    if (absl::IsUnimplemented(run.status()))
      return Step{"reference", [convolution] {
                    runReference(convolution);
                    return absl::OkStatus();
                  }};
    ABSL_RETURN_IF_ERROR(run.status());
    return Step{"oneDNN", std::move(*run)};
  }

  absl::StatusOr<Step> prepareStep(BoundCollective collective) {
    return Step{"", [this, collective = std::move(collective)] {
                  return device.getChannel().start(collective);
                }};
  }

  absl::StatusOr<Step> prepareStep(BoundWait) {
    return Step{"", [this] { return device.getChannel().finish(); }};
  }

  HostDevice &device;
  std::unique_ptr<Arena> workspace;
  std::vector<Mapping> images;
  std::vector<MappedKernel> kernels;
  uint64_t plansMade = 0;
};
} // namespace

static absl::StatusOr<Mapping> mapImage(const format::Image &image) {
  const auto &data = items(image.data());
  size_t size = data.size() + kOverreadBytes;
  void *base = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED)
    return absl::ErrnoToStatus(errno, "cannot map the program's code");
  Mapping mapping(static_cast<std::byte *>(base),
                  [size](std::byte *address) { munmap(address, size); });
  std::memcpy(base, data.data(), data.size());
  if (mprotect(base, size, PROT_READ | PROT_EXEC) != 0)
    return absl::ErrnoToStatus(errno,
                               "cannot make the program's code executable");
  return mapping;
}

absl::Status HostModule::map(const format::Variant &variant) {
  for (const format::Image *image : items(variant.images())) {
    ABSL_ASSIGN_OR_RETURN(images.emplace_back(), mapImage(*image));
  }
  for (const format::Kernel *kernel : items(variant.kernels()))
    kernels.push_back(
        {images[kernel->image()].get() + kernel->offset(), kernel->threads()});
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Executable>>
HostModule::prepare(std::vector<BoundCommand> commands) {
  // The plans that new shapes displace leave the heap full of gaps.
  constexpr uint64_t plansBetweenTrims = 32;
  if (++plansMade % plansBetweenTrims == 0)
    malloc_trim(0);

  auto executable = std::make_unique<HostExecutable>();
  for (BoundCommand &command : commands) {
    ABSL_ASSIGN_OR_RETURN(
        executable->steps.emplace_back(),
        std::visit([&](auto &op) { return prepareStep(std::move(op)); },
                   command));
  }
  return executable;
}

absl::StatusOr<std::unique_ptr<Module>>
HostDevice::load(const format::Variant &variant) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Arena> workspace, createArena());
  auto module = std::make_unique<HostModule>(*this, std::move(workspace));
  ABSL_RETURN_IF_ERROR(module->map(variant));
  return module;
}
