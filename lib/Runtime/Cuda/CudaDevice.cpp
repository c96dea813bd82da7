// The CUDA device: its memory, its copies, and what `doctor` says about it.

#include "CudaModule.h"
#include "Prefetcher.h"

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

using namespace headwater;
using namespace headwater::cuda;

/// The pinned memory that copies go through. A large copy is cut into pieces,
/// so that the GPU moves one while the host moves the next.
static constexpr size_t kStagingBytes = size_t{32} << 20;
static constexpr size_t kPieceBytes = size_t{2} << 20;

/// A smaller input is copied in less time than a few launches take.
static constexpr int64_t kLeastPrefetchedBytes = int64_t{1} << 19;

static constexpr std::array kLibraries = {Library::Cublas, Library::Cudnn,
                                          Library::Nvrtc, Library::CudaRuntime};

namespace {
class CudaMemory : public Memory {
public:
  CudaMemory(const Driver &driver, MemoryUsage &usage, CUdeviceptr address,
             int64_t size)
      : Memory(usage, address), driver(driver) {
    setSize(size);
  }
  ~CudaMemory() override { driver.cuMemFree(getAddress()); }

private:
  const Driver &driver;
};

/// Addresses for all of the GPU's memory, which is mapped in as it is needed.
class CudaArena : public Arena {
public:
  static absl::StatusOr<std::unique_ptr<Arena>> create(Context &context,
                                                       MemoryUsage &usage);

  CudaArena(Context &context, MemoryUsage &usage, CUdeviceptr address,
            int64_t reserved, int64_t granularity)
      : Arena(usage, address), context(context), driver(context.driver),
        reserved(reserved), granularity(granularity) {}

  ~CudaArena() override {
    CudaArena::release();
    driver.cuMemAddressFree(getAddress(), reserved);
  }

  absl::Status grow(int64_t bytes) override;
  void release() override;

private:
  Context &context;
  const Driver &driver;
  int64_t reserved, granularity;
  /// The size of each mapping, in order.
  std::vector<int64_t> pieces;
};

class CudaDevice : public Device {
public:
  CudaDevice(Gpu gpu, const Group &group)
      : context(std::move(gpu), group, *this), driver(context.driver),
        matmuls(context), attentions(context), convolutions(context) {}

  absl::Status open();
  void makeCurrent() override { context.makeCurrent(); }
  bool sharesHostMemory() const override { return false; }
  absl::StatusOr<std::unique_ptr<Memory>> allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Arena>> createArena() override {
    return CudaArena::create(context, usage);
  }
  int64_t getFreeBytes() override;
  absl::Status write(DevicePointer target,
                     std::span<const std::byte> source) override;
  Tensor prefetch(DType dtype, std::vector<int64_t> shape,
                  const FillTensor &fill) override;
  absl::Status read(std::span<std::byte> target, DevicePointer source) override;
  absl::Status zero(DevicePointer target, int64_t bytes) override;
  absl::Status copy(const Transfer &transfer) override;
  absl::Status follow(void *stream) override {
    return context.order(static_cast<CUstream>(stream), context.getStream());
  }
  absl::Status precede(void *stream) override {
    return context.order(context.getStream(), static_cast<CUstream>(stream));
  }
  absl::Status synchronize() override;
  absl::Status exchange(const BoundCollective &collective) override;
  absl::StatusOr<std::unique_ptr<Module>>
  load(const format::Variant &variant) override;

private:
  /// Room for the next piece of a copy that has `bytes` left.
  absl::StatusOr<std::span<std::byte>> stage(size_t bytes);

  Context context;
  const Driver &driver;
  MatmulPlanner matmuls;
  AttentionPlanner attentions;
  ConvolutionPlanner convolutions;
  NcclChannel nccl{context};

  Prefetcher prefetcher{context};
  std::shared_ptr<void> staging;
  size_t stagingUsed = 0;
  /// Staged bytes, and where they go once they have arrived.
  std::vector<std::pair<std::span<std::byte>, std::byte *>> pendingReads;
};

class CudaBackend : public Backend {
public:
  absl::StatusOr<DeviceInfo> probe() override;
  std::vector<Diagnosis> diagnose() override;
  bool supports(std::string_view feature) override;
  void warmUp(const std::stop_token &stop, int gpu) override;
  absl::StatusOr<std::unique_ptr<Device>> open(const Group &group) override;
};
} // namespace

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

static CUmemAllocationProp getProperties(const Gpu &gpu) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu.device}};
}

absl::StatusOr<std::unique_ptr<Arena>> CudaArena::create(Context &context,
                                                         MemoryUsage &usage) {
  const Driver &driver = context.driver;
  CUmemAllocationProp properties = getProperties(context.gpu);
  size_t granularity = 0;
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuMemGetAllocationGranularity(
          &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
      "manage virtual memory"));
  auto multiple = static_cast<int64_t>(granularity);
  int64_t reserved = alignTo(context.gpu.memoryBytes, multiple);
  CUdeviceptr address = 0;
  ABSL_RETURN_IF_ERROR(
      driver.check(driver.cuMemAddressReserve(&address, reserved, 0, 0, 0),
                   "reserve addresses"));
  return std::make_unique<CudaArena>(context, usage, address, reserved,
                                     multiple);
}

absl::Status CudaArena::grow(int64_t bytes) {
  int64_t size = alignTo(bytes + kOverreadBytes, granularity);
  int64_t more = size - getSize();
  if (more <= 0)
    return absl::OkStatus();

  CUmemAllocationProp properties = getProperties(context.gpu);
  CUmemGenericAllocationHandle piece = 0;
  CUresult result = size > reserved
                        ? CUDA_ERROR_OUT_OF_MEMORY
                        : driver.cuMemCreate(&piece, more, &properties, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return context.device.outOfMemory(more);
  ABSL_RETURN_IF_ERROR(driver.check(result, "allocate memory"));

  // The mapping keeps the memory alive.
  CUdeviceptr end = getAddress() + getSize();
  result = driver.cuMemMap(end, more, 0, piece, 0);
  driver.cuMemRelease(piece);
  ABSL_RETURN_IF_ERROR(driver.check(result, "map memory"));
  CUmemAccessDesc access{properties.location,
                         CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  result = driver.cuMemSetAccess(end, more, &access, 1);
  if (result != CUDA_SUCCESS) {
    driver.cuMemUnmap(end, more);
    return driver.check(result, "map memory");
  }
  pieces.push_back(more);
  setSize(size);
  return absl::OkStatus();
}

void CudaArena::release() {
  context.synchronize().IgnoreError();
  for (; !pieces.empty(); pieces.pop_back()) {
    setSize(getSize() - pieces.back());
    driver.cuMemUnmap(getAddress() + getSize(), pieces.back());
  }
}

absl::StatusOr<std::unique_ptr<Memory>> CudaDevice::allocate(int64_t bytes) {
  int64_t size = alignTo(bytes + kOverreadBytes);
  CUdeviceptr address = 0;
  CUresult result = driver.cuMemAlloc(&address, size);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return outOfMemory(size);
  ABSL_RETURN_IF_ERROR(driver.check(result, "allocate memory"));
  return std::make_unique<CudaMemory>(driver, usage, address, size);
}

int64_t CudaDevice::getFreeBytes() {
  size_t free = 0, total = 0;
  driver.cuMemGetInfo(&free, &total);
  return static_cast<int64_t>(free);
}

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

absl::Status CudaDevice::open() {
  ABSL_RETURN_IF_ERROR(context.open());
  void *pinned = nullptr;
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuMemAllocHost(&pinned, kStagingBytes), "pin host memory"));
  staging.reset(pinned, driver.cuMemFreeHost);
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> CudaDevice::stage(size_t bytes) {
  size_t size = std::min(bytes, kPieceBytes);
  if (stagingUsed + size > kStagingBytes)
    ABSL_RETURN_IF_ERROR(synchronize());
  std::span room(static_cast<std::byte *>(staging.get()) + stagingUsed, size);
  stagingUsed += alignTo(std::ssize(room));
  return room;
}

Tensor CudaDevice::prefetch(DType dtype, std::vector<int64_t> shape,
                            const FillTensor &fill) {
  int64_t bytes = std::ssize(Tensor(dtype, shape, nullptr).getBytes());
  // If memory is short, the input takes the usual way.
  if (bytes >= kLeastPrefetchedBytes)
    if (auto tensor = prefetcher.prefetch(dtype, shape, bytes, fill);
        tensor.ok())
      return *tensor;
  return Device::prefetch(dtype, std::move(shape), fill);
}

absl::Status CudaDevice::write(DevicePointer target,
                               std::span<const std::byte> source) {
  if (DevicePointer twin = prefetcher.findTwin(source)) {
    usage.current += prefetcher.takeNewBytes();
    usage.peak = std::max(usage.peak, usage.current);
    return copy({reinterpret_cast<void *>(target),
                 reinterpret_cast<void *>(twin), std::ssize(source)});
  }
  for (size_t done = 0; done < source.size();) {
    ABSL_ASSIGN_OR_RETURN(std::span room, stage(source.size() - done));
    std::memcpy(room.data(), &source[done], room.size());
    ABSL_RETURN_IF_ERROR(
        driver.check(driver.cuMemcpyHtoDAsync(target + done, room.data(),
                                              room.size(), context.getStream()),
                     "copy to the GPU"));
    done += room.size();
  }
  return absl::OkStatus();
}

absl::Status CudaDevice::read(std::span<std::byte> target,
                              DevicePointer source) {
  for (size_t done = 0; done < target.size();) {
    ABSL_ASSIGN_OR_RETURN(std::span room, stage(target.size() - done));
    CUresult result = driver.cuMemcpyDtoHAsync(
        room.data(), source + done, room.size(), context.getStream());
    if (result != CUDA_SUCCESS) {
      // The caller gives up, and with that the targets of earlier reads.
      pendingReads.clear();
      return driver.check(result, "copy from the GPU");
    }
    pendingReads.emplace_back(room, &target[done]);
    done += room.size();
  }
  return absl::OkStatus();
}

absl::Status CudaDevice::zero(DevicePointer target, int64_t bytes) {
  if (bytes == 0)
    return absl::OkStatus();
  return driver.check(
      driver.cuMemsetD8Async(target, 0, bytes, context.getStream()),
      "clear memory");
}

absl::Status CudaDevice::copy(const Transfer &transfer) {
  if (transfer.bytes == 0)
    return absl::OkStatus();
  return driver.check(
      driver.cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(transfer.target),
                           reinterpret_cast<CUdeviceptr>(transfer.source),
                           transfer.bytes, context.getStream()),
      "copy a tensor");
}

absl::Status CudaDevice::exchange(const BoundCollective &collective) {
  ABSL_RETURN_IF_ERROR(nccl.enqueue(collective));
  return nccl.enqueue(BoundWait{collective.number});
}

absl::Status CudaDevice::synchronize() {
  absl::Status status = context.synchronize();
  for (auto [room, target] : pendingReads)
    std::memcpy(target, room.data(), room.size());
  pendingReads.clear();
  stagingUsed = 0;
  return status;
}

absl::StatusOr<std::unique_ptr<Module>>
CudaDevice::load(const format::Variant &variant) {
  auto module = std::make_unique<CudaModule>(context, matmuls, attentions,
                                             convolutions, nccl);
  ABSL_RETURN_IF_ERROR(module->load(variant));
  return module;
}

//===----------------------------------------------------------------------===//
// Backend
//===----------------------------------------------------------------------===//

absl::StatusOr<DeviceInfo> CudaBackend::probe() {
  ABSL_ASSIGN_OR_RETURN(Gpu gpu, Gpu::find());
  for (Library library : kLibraries)
    ABSL_RETURN_IF_ERROR(findLibrary(library).status());
  return DeviceInfo{
      Target::Cuda, gpu.name, {fmt::format("sm_{}", gpu.architecture)}};
}

static absl::StatusOr<std::string> describeDriver() {
  ABSL_ASSIGN_OR_RETURN(Driver driver, loadDriver());
  return fmt::format("runs CUDA {}.{}", driver.version / 1000,
                     driver.version % 1000 / 10);
}

static absl::StatusOr<std::string> describeGpu() {
  ABSL_ASSIGN_OR_RETURN(Gpu gpu, Gpu::find());
  return fmt::format("{}, sm_{}, {}", gpu.name, gpu.architecture,
                     formatBytes(gpu.memoryBytes));
}

static absl::StatusOr<std::string> describeLibrary(Library library) {
  ABSL_ASSIGN_OR_RETURN(LibraryFile file, findLibrary(library));
  if (loadDriver().ok() && library == Library::Cublas)
    ABSL_RETURN_IF_ERROR(loadCublas().status());
  if (loadDriver().ok() && library == Library::Cudnn)
    ABSL_RETURN_IF_ERROR(loadCudnn().status());
  if (loadDriver().ok() && library == Library::Nccl)
    ABSL_RETURN_IF_ERROR(loadNccl().status());
  if (file.version.empty())
    return file.path;
  return fmt::format("{} at {}", fmt::join(file.version, "."), file.path);
}

std::vector<Diagnosis> CudaBackend::diagnose() {
  std::vector<Diagnosis> report = {{"driver", describeDriver()}};
  if (loadDriver().ok())
    report.push_back({"GPU", describeGpu()});
  for (Library library : kLibraries)
    report.push_back({std::string(getName(library)), describeLibrary(library)});
  report.push_back(
      {"NCCL", describeLibrary(Library::Nccl), /*isForRanks=*/true});
  return report;
}

/// PTX runs on later architectures too, unless a suffix ties it to one.
bool CudaBackend::supports(std::string_view feature) {
  absl::StatusOr<Gpu> gpu = Gpu::find();
  if (!gpu.ok() || !feature.starts_with("sm_"))
    return false;
  if (int needed = 0; absl::SimpleAtoi(feature.substr(3), &needed))
    return needed <= gpu->architecture;
  return feature == fmt::format("sm_{}a", gpu->architecture);
}

void CudaBackend::warmUp(const std::stop_token &stop, int gpu) {
  CUcontext primary = nullptr;
  if (absl::StatusOr<Gpu> found = Gpu::find(gpu); found.ok())
    found->driver.cuDevicePrimaryCtxRetain(&primary, found->device);
  // A model that has been compiled by now is small, and may not need cuDNN.
  if (!stop.stop_requested())
    loadCudnn().IgnoreError();
}

absl::StatusOr<std::unique_ptr<Device>> CudaBackend::open(const Group &group) {
  ABSL_ASSIGN_OR_RETURN(Gpu gpu, Gpu::find(group.gpu));
  auto device = std::make_unique<CudaDevice>(std::move(gpu), group);
  ABSL_RETURN_IF_ERROR(device->open());
  return device;
}

Backend *headwaterGetBackend() {
  static CudaBackend backend;
  return &backend;
}
