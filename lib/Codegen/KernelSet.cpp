// Finds equal kernels by their text, and compiles each once: in parallel, and
// only if the disk does not hold it already.

#include "KernelSet.h"

#include "headwater/Dialect/Plan/Locality.h"
#include "headwater/Dialect/Plan/Steps.h"
#include "headwater/Runtime/DiskCache.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Parallel.h"
#include "llvm/Support/xxhash.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;

static CodeTarget::Kind getKind(Target target) {
  switch (target) {
  case Target::Cpu:
    return CodeTarget::Kind::Cpu;
  case Target::Cuda:
    return CodeTarget::Kind::Cuda;
  case Target::Emulated:
    return CodeTarget::Kind::Emulated;
  }
  llvm_unreachable("unknown target");
}

static Machine getMachine(const CodeTarget &target) {
  if (target.kind != CodeTarget::Kind::Cpu)
    return {.isGpu = true,
            .vectorBytes = 16,
            .addsVectorsAtomically =
                !target.isCuda() || target.getCapability() >= 90};
  auto has = [&](StringRef name) {
    return llvm::is_contained(target.features, name);
  };
  return {.isGpu = false,
          .vectorBytes = has("avx512bw") ? 64U : (has("avx2") ? 32U : 16U)};
}

KernelSet::KernelSet(const DeviceInfo &device)
    : target{getKind(device.target), device.features},
      machine(getMachine(target)) {}

/// Layers repeat their fusions, and comparing those is far quicker than
/// emitting and printing them.
FailureOr<KernelSet::Call> KernelSet::emit(plan::FusionOp fusion) {
  using Equivalence = OperationEquivalence;
  llvm::hash_code hash(0);
  for (Operation &op : *fusion.getBody())
    hash = llvm::hash_combine(
        hash, Equivalence::computeHash(&op, Equivalence::ignoreHashValue,
                                       Equivalence::ignoreHashValue,
                                       Equivalence::IgnoreLocations));
  for (auto &[earlier, call] :
       llvm::make_second_range(llvm::make_range(emitted.equal_range(hash))))
    if (earlier.getSchedule() == fusion.getSchedule() &&
        earlier.getSpace() == fusion.getSpace() &&
        planCaches(earlier, machine) == planCaches(fusion, machine) &&
        plan::isGrouped(earlier) == plan::isGrouped(fusion) &&
        Equivalence::isRegionEquivalentTo(&earlier->getRegion(0),
                                          &fusion->getRegion(0),
                                          Equivalence::IgnoreLocations))
      return call;

  FailureOr<Call> call = emitAnew(fusion);
  // A fault names the node of its own layer.
  if (succeeded(call) && call->launch.faults.empty())
    emitted.emplace(hash, std::pair(fusion, *call));
  return call;
}

FailureOr<KernelSet::Call> KernelSet::emitAnew(plan::FusionOp fusion) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(fusion.getLoc());
  FailureOr<EmittedKernel> kernel = emitKernel(fusion, machine, *module);
  if (failed(kernel))
    return failure();
  KernelBody &body = kernel->body;
  body.function.setName(kBodyName);

  // Without locations, the text holds nothing that a user wrote.
  std::string text = fmt::format("// {} threads, {} bytes of shared memory\n",
                                 body.threads, body.sharedBytes);
  if (body.residents > 0)
    text += fmt::format("// {} blocks on a processor\n", body.residents);
  llvm::raw_string_ostream os(text);
  module->print(os, OpPrintingFlags()
                        .assumeVerified()
                        .enableDebugInfo(false)
                        .elideLargeElementsAttrs(INT64_MAX)
                        .useLocalScope());
  auto [known, isNew] = bodyNumbers.try_emplace(text, bodies.size());
  if (isNew)
    bodies.push_back({fusion, known->first(), body.threads, body.sharedBytes,
                      body.residents});
  return Call{known->second, body.threads, std::move(kernel->launch)};
}

/// All of a kernel but its name.
static std::string describe(const KernelSource &source) {
  return fmt::format("// group: {}, writes state: {}\n{}\n", source.isGroup,
                     source.writesState, fmt::join(source.bodies, "\n"));
}

uint32_t KernelSet::getKernel(ArrayRef<unsigned> numbers, bool isGroup,
                              bool writesState) {
  auto [known, isNew] = indices.try_emplace(
      {numbers.vec(), isGroup, writesState}, sources.size());
  if (!isNew)
    return known->second;
  KernelSource &source = sources.emplace_back();
  source.isGroup = isGroup;
  source.writesState = writesState;
  source.residents = isGroup ? 0 : bodies[numbers.front()].residents;
  for (unsigned number : numbers) {
    source.bodies.push_back(bodies[number].text.str());
    source.threads = bodies[number].threads;
    source.sharedBytes =
        std::max(source.sharedBytes, bodies[number].sharedBytes);
  }
  auto getSchedule = [&](unsigned number) {
    return bodies[number].fusion.getSchedule();
  };
  // Only loops share a launch with another schedule.
  bool isMixed = !llvm::all_equal(llvm::map_range(numbers, getSchedule));
  std::string schedule(isMixed ? StringRef(plan::kLoop)
                               : getSchedule(numbers.front()));
  std::ranges::replace_if(schedule, std::not_fn(llvm::isAlpha), '_');
  source.name = fmt::format("{}{}_{:010x}", schedule, isGroup ? "_group" : "",
                            llvm::xxh3_64bits(describe(source)) >> 24);
  return known->second;
}

static absl::Status dump(StringRef folder, const Twine &name, StringRef text) {
  if (folder.empty())
    return absl::OkStatus();
  llvm::Error error =
      llvm::errorCodeToError(llvm::sys::fs::create_directories(folder));
  if (!error)
    error =
        llvm::writeToOutput((folder + "/" + name).str(), [&](raw_ostream &os) {
          os << text;
          return llvm::Error::success();
        });
  if (error)
    return absl::UnavailableError(
        fmt::format("cannot write kernels to '{}': {}", folder.str(),
                    toString(std::move(error))));
  return absl::OkStatus();
}

static absl::StatusOr<std::string> getCode(const KernelSource &source,
                                           const CodeTarget &target,
                                           StringRef dumpFolder) {
  std::string description = describe(source);
  ABSL_RETURN_IF_ERROR(dump(dumpFolder, source.name + ".mlir", description));
  std::string key = fmt::format(
      "{} {} {} {}\n{}", getBackendDigest(), fmt::underlying(target.kind),
      fmt::join(target.features, ","), source.name, description);
  DiskCache cache("kernels");
  std::optional<std::string> code = cache.lookup(key);
  if (!code) {
    ABSL_ASSIGN_OR_RETURN(code, compileKernel(source, target));
    cache.store(key, *code);
  }
  if (target.isCuda())
    ABSL_RETURN_IF_ERROR(dump(dumpFolder, source.name + ".ptx", *code));
  return std::move(*code);
}

absl::Status KernelSet::dumpFusions(StringRef folder) const {
  for (const auto &[key, index] : indices) {
    std::string text;
    llvm::raw_string_ostream os(text);
    for (unsigned number : std::get<0>(key)) {
      // Where its results go differs from call to call.
      OwningOpRef<Operation *> copy = bodies[number].fusion->clone();
      copy->setDiscardableAttrs(ArrayRef<NamedAttribute>());
      copy->print(os, OpPrintingFlags().assumeVerified().useLocalScope());
      os << "\n";
    }
    ABSL_RETURN_IF_ERROR(dump(folder, sources[index].name + ".fusion", text));
  }
  return absl::OkStatus();
}

absl::Status KernelSet::compileInto(format::VariantT &variant,
                                    StringRef dumpFolder) const {
  if (!dumpFolder.empty())
    ABSL_RETURN_IF_ERROR(dumpFusions(dumpFolder));
  std::vector<absl::StatusOr<std::string>> codes(sources.size());
  llvm::parallelFor(0, sources.size(), [&](size_t index) {
    codes[index] = getCode(sources[index], target, dumpFolder);
  });

  for (auto [source, code] : llvm::zip_equal(sources, codes)) {
    if (absl::IsInternal(code.status()))
      return absl::InternalError(fmt::format("cannot compile the kernel {}: {}",
                                             source.name,
                                             code.status().message()));
    ABSL_RETURN_IF_ERROR(code.status());
    // Host kernels share an image. PTX is kept apart, so that the driver
    // compiles and caches each kernel alone.
    if (variant.images.empty() || target.isCuda())
      variant.images.push_back(std::make_unique<format::ImageT>());
    std::vector<uint8_t> &image = variant.images.back()->data;
    image.resize(llvm::alignTo(image.size(), kImageAlignment));
    auto &kernel =
        *variant.kernels.emplace_back(std::make_unique<format::KernelT>());
    kernel.name = source.name;
    kernel.image = variant.images.size() - 1;
    kernel.offset = image.size();
    kernel.threads = source.threads;
    llvm::append_range(image, *code);
  }
  return absl::OkStatus();
}
