// Has the driver compile PTX, in one of two ways. Its linker returns machine
// code, which can be cached, but treats all code as relocatable. For Hopper's
// tensor cores that is too slow: every product is awaited at once, and groups
// of threads cannot trade registers.

#include "Context.h"

#include "headwater/Runtime/DiskCache.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace headwater;
using namespace headwater::cuda;

namespace {
/// The options that make the driver's compiler say what it objects to.
struct ErrorLog {
  ErrorLog() = default;
  ErrorLog(const ErrorLog &) = delete;

  absl::Status check(const Driver &driver, CUresult result) const {
    absl::Status status = driver.check(result, "compile the program's kernels");
    if (status.ok())
      return status;
    return {status.code(),
            fmt::format("{}\n{}", status.message(), text.data())};
  }

  std::array<char, 4096> text = {};
  std::array<CUjit_option, 2> options = {CU_JIT_ERROR_LOG_BUFFER,
                                         CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void *, 2> values = {text.data(),
                                  reinterpret_cast<void *>(text.size() - 1)};
};
} // namespace

static absl::StatusOr<std::string> link(const Driver &driver, std::string ptx) {
  ErrorLog log;
  CUlinkState state = nullptr;
  ABSL_RETURN_IF_ERROR(
      driver.check(driver.cuLinkCreate(log.options.size(), log.options.data(),
                                       log.values.data(), &state),
                   "start its compiler"));
  Owned<CUlinkState> owner(state, driver.cuLinkDestroy);

  ABSL_RETURN_IF_ERROR(
      log.check(driver, driver.cuLinkAddData(state, CU_JIT_INPUT_PTX,
                                             ptx.data(), ptx.size() + 1,
                                             "kernels", 0, nullptr, nullptr)));
  void *cubin = nullptr;
  size_t size = 0;
  ABSL_RETURN_IF_ERROR(
      log.check(driver, driver.cuLinkComplete(state, &cubin, &size)));
  return std::string(static_cast<const char *>(cubin), size);
}

absl::StatusOr<Owned<CUmodule>>
Context::loadModule(std::string_view ptx) const {
  DiskCache cache("cubins");
  std::string key =
      fmt::format("sm_{} driver {}\n{}", gpu.architecture, driver.version, ptx);
  std::optional<std::string> cubin = cache.lookup(key);
  if (!cubin) {
    ABSL_ASSIGN_OR_RETURN(cubin, link(driver, std::string(ptx)));
    cache.store(key, *cubin);
  }
  CUmodule module = nullptr;
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuModuleLoadData(&module, cubin->data()), "load the kernels"));
  return Owned<CUmodule>(module, driver.cuModuleUnload);
}

absl::StatusOr<CUfunction> Context::getFunction(const Owned<CUmodule> &module,
                                                const std::string &name) const {
  CUfunction function = nullptr;
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuModuleGetFunction(&function, module.get(), name.c_str()),
      fmt::format("find kernel '{}'", name)));
  return function;
}

/// What precedes all kernels, and then the one with this name.
static absl::StatusOr<std::string> extractKernel(std::string_view ptx,
                                                 std::string_view name) {
  constexpr std::string_view opening = ".visible .entry ";
  size_t begin = ptx.find(fmt::format("{}{}(", opening, name));
  if (begin == std::string_view::npos)
    return absl::InternalError(fmt::format("there is no kernel '{}'", name));
  size_t end = ptx.find(opening, begin + 1);
  return fmt::format("{}{}", ptx.substr(0, ptx.find(opening)),
                     ptx.substr(begin, end - begin));
}

absl::StatusOr<CUfunction> Context::loadKernel(std::string_view ptx,
                                               const std::string &name,
                                               int sharedBytes) {
  Owned<CUmodule> &module = kernels[name];
  if (!module) {
    ABSL_ASSIGN_OR_RETURN(std::string text, extractKernel(ptx, name));
    ErrorLog log;
    CUmodule loaded = nullptr;
    ABSL_RETURN_IF_ERROR(log.check(
        driver,
        driver.cuModuleLoadDataEx(&loaded, text.c_str(), log.options.size(),
                                  log.options.data(), log.values.data())));
    module.reset(loaded, driver.cuModuleUnload);
  }
  ABSL_ASSIGN_OR_RETURN(CUfunction function, getFunction(module, name));
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuFuncSetAttribute(function,
                                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                sharedBytes),
      "reserve shared memory"));
  return function;
}
