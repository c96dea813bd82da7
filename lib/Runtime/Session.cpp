// Opens a program's device, and offers each call to the variants in turn.

#include "headwater/Runtime/Session.h"

#include "VariantRunner.h"

#include <absl/crc/crc32c.h>
#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <deque>
#include <set>

using namespace headwater;

/// How many times `compileFallback` is asked for more variants.
static constexpr size_t kMaxFallbacks = 8;

struct Session::Impl {
  Impl(Target target, Backend &backend, std::unique_ptr<Device> opened,
       SessionOptions options)
      : target(target), backend(backend), device(std::move(opened)),
        compileFallback(std::move(options.compileFallback)),
        shared{.device = *device,
               .rank = options.group.rank,
               .states = {*device, options.group.rank,
                          std::move(options.loadWeight), options.borrowWeights},
               .control = {.seed = options.seed}} {}

  absl::Status addVariants(VerifiedProgram verified);
  absl::Status addFallback(const format::Guard &failedGuard);
  absl::StatusOr<Outcome> run(VariantRunner &variant, const Request &request);
  absl::StatusOr<NamedTensors> call(const Request &request);
  /// Runs the first variant from `variant` on whose guards hold, and says
  /// which.
  absl::StatusOr<NamedTensors> call(const Request &request, size_t &variant);
  absl::StatusOr<NamedTensors> launchForward(const NamedTensors &inputs,
                                             Frame &frame);
  absl::StatusOr<NamedTensors> launchBackward(NamedTensors inputs,
                                              Frame &frame);

  /// These bracket any use of the device.
  absl::Status enter();
  absl::Status leave();
  absl::Status wait();

  Target target;
  Backend &backend;
  std::deque<ProgramBytes> programs;
  std::unique_ptr<Device> device;
  decltype(SessionOptions::compileFallback) compileFallback;
  SharedResources shared;
  std::deque<VariantRunner> variants;
  std::map<int64_t, Frame> frames;
  /// The variant of the last "forward" without a frame, and its count of calls.
  std::optional<std::pair<size_t, uint64_t>> lastForward;
  std::optional<void *> stream;
  /// For `sumOverRanks`.
  std::unique_ptr<Memory> mailbox;
};

static absl::Status checkFeatures(const format::Program &program,
                                  Backend &backend) {
  ABSL_ASSIGN_OR_RETURN(DeviceInfo info, backend.probe());
  std::vector<std::string_view> missing;
  for (const flatbuffers::String *feature : items(program.features()))
    if (!backend.supports(text(feature)))
      missing.push_back(text(feature));
  if (missing.empty())
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("the program needs {}, which this device ({}) lacks\n"
                  "note: compile the model on this machine",
                  fmt::join(missing, ", "), info.name));
}

absl::Status Session::Impl::addVariants(VerifiedProgram verified) {
  for (VerifiedVariant &variant : verified.variants) {
    ABSL_RETURN_IF_ERROR(shared.states.add(*variant.variant));
    VariantRunner added(std::move(variant), shared);
    if (!variants.empty() &&
        added.describeCollectives() != variants.front().describeCollectives())
      return damagedProgram("its variants have different collectives");
    variants.push_back(std::move(added));
  }
  return absl::OkStatus();
}

absl::Status Session::Impl::addFallback(const format::Guard &failedGuard) {
  if (!compileFallback || programs.size() > kMaxFallbacks)
    return absl::FailedPreconditionError(
        fmt::format("the inputs break an assumption of the program, and it has "
                    "no more general variant: {}",
                    text(failedGuard.description())));
  ABSL_ASSIGN_OR_RETURN(ProgramBytes bytes, compileFallback());

  ABSL_ASSIGN_OR_RETURN(VerifiedProgram verified, verifyProgram(bytes));
  if (verified.program->target() != target)
    return absl::InternalError("the fallback is for another device");
  ABSL_RETURN_IF_ERROR(checkFeatures(*verified.program, backend));
  programs.push_back(std::move(bytes));
  return addVariants(std::move(verified));
}

/// Runs a variant; if memory is short, once more without what can be remade.
absl::StatusOr<Outcome> Session::Impl::run(VariantRunner &variant,
                                           const Request &request) {
  absl::StatusOr<Outcome> outcome = variant.run(request);
  if (!absl::IsResourceExhausted(outcome.status()) || !variant.canRepeatCall())
    return outcome;
  ABSL_RETURN_IF_ERROR(device->synchronize());
  for (VariantRunner &other : variants)
    other.releaseMemory();
  shared.arena->release();
  return variant.run(request);
}

absl::Status Session::Impl::enter() {
  device->makeCurrent();
  return stream ? device->follow(*stream) : absl::OkStatus();
}

absl::Status Session::Impl::leave() {
  return stream ? device->precede(*stream) : absl::OkStatus();
}

absl::Status Session::Impl::wait() {
  device->makeCurrent();
  const format::Entry *entry = std::exchange(shared.unchecked, nullptr);
  ABSL_RETURN_IF_ERROR(device->synchronize());
  return entry ? checkFault(*entry, shared.finalControl) : absl::OkStatus();
}

absl::StatusOr<NamedTensors> Session::Impl::call(const Request &request,
                                                 size_t &variant) {
  ABSL_RETURN_IF_ERROR(wait());
  ABSL_RETURN_IF_ERROR(enter());
  for (;; ++variant) {
    ABSL_ASSIGN_OR_RETURN(Outcome outcome, run(variants[variant], request));
    if (!outcome.failedGuard) {
      if (request.entry != kRefreshEntry && request.entry != kBackwardEntry &&
          request.entry != kEvaluateEntry && request.entry != kTotalEntry)
        ++shared.control.call;
      ABSL_RETURN_IF_ERROR(leave());
      return std::move(outcome.outputs);
    }
    if (variant + 1 == variants.size())
      ABSL_RETURN_IF_ERROR(addFallback(*outcome.failedGuard));
  }
}

absl::StatusOr<NamedTensors> Session::Impl::call(const Request &request) {
  size_t variant = 0;
  uint64_t calls = shared.control.call;
  bool isBackward = request.entry == kBackwardEntry && lastForward;
  if (isBackward)
    std::tie(variant, shared.control.call) = *lastForward;
  absl::StatusOr<NamedTensors> outputs = call(request, variant);
  if (isBackward)
    shared.control.call = calls;
  else if (request.entry == kForwardEntry && outputs.ok())
    lastForward = {variant, calls};
  return outputs;
}

absl::StatusOr<NamedTensors>
Session::Impl::launchForward(const NamedTensors &inputs, Frame &frame) {
  if (!frame.arena) {
    device->makeCurrent();
    ABSL_ASSIGN_OR_RETURN(frame.arena, device->createArena());
  }
  frame.values.clear();
  frame.variant = 0;
  frame.control = shared.control;
  ABSL_ASSIGN_OR_RETURN(frame.values, call({kForwardEntry, inputs, nullptr,
                                            /*isLaunch=*/true, &frame},
                                           frame.variant));
  NamedTensors outputs;
  for (const auto &output : frame.values)
    if (!output.first.starts_with(kSavedPrefix))
      outputs.insert(output);
  return outputs;
}

absl::StatusOr<NamedTensors> Session::Impl::launchBackward(NamedTensors inputs,
                                                           Frame &frame) {
  if (frame.values.empty())
    return absl::FailedPreconditionError(
        "the backward pass needs a forward pass in the same frame");
  for (const auto &[name, saved] : frame.values)
    inputs.insert_or_assign(name, saved);
  return call({kBackwardEntry, inputs, nullptr, /*isLaunch=*/true, &frame},
              frame.variant);
}

Session::Session(std::unique_ptr<Impl> impl) : impl(std::move(impl)) {}

Session::~Session() { impl->wait().IgnoreError(); }

absl::StatusOr<std::unique_ptr<Session>>
Session::create(ProgramBytes program, SessionOptions options) {
  ABSL_ASSIGN_OR_RETURN(VerifiedProgram verified, verifyProgram(program));
  Target target = verified.program->target();
  ABSL_ASSIGN_OR_RETURN(Backend * backend, loadBackend(target));
  ABSL_RETURN_IF_ERROR(checkFeatures(*verified.program, *backend));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Device> device,
                        backend->open(options.group));

  bool deferStates = options.deferStates;
  auto impl = std::make_unique<Impl>(target, *backend, std::move(device),
                                     std::move(options));
  impl->programs.push_back(std::move(program));
  ABSL_ASSIGN_OR_RETURN(impl->shared.arena, impl->device->createArena());
  ABSL_ASSIGN_OR_RETURN(impl->shared.controlMemory,
                        impl->device->allocate(sizeof(Control)));
  ABSL_RETURN_IF_ERROR(impl->addVariants(std::move(verified)));
  if (!deferStates)
    ABSL_RETURN_IF_ERROR(impl->shared.states.place());
  ABSL_RETURN_IF_ERROR(impl->variants.front().load());

  std::string collectives = impl->variants.front().describeCollectives();
  std::unique_ptr<Session> session(new Session(std::move(impl)));
  if (collectives.empty() && session->getRank().size > 1)
    return absl::FailedPreconditionError(
        "the program is for one rank\nnote: compile it with --zero-stage 0, 1 "
        "or 2");
  ABSL_RETURN_IF_ERROR(session->requireSame(
      collectives, "the ranks differ in their model or in how it is compiled"));
  return session;
}

std::vector<std::string> Session::getInputNames(std::string_view entry) const {
  std::vector<std::string> names;
  for (InputInfo &input : getInputs(entry))
    names.push_back(std::move(input.name));
  return names;
}

std::vector<InputInfo> Session::getInputs(std::string_view entry) const {
  std::vector<InputInfo> inputs;
  bool follows = entry == kBackwardEntry && impl->lastForward;
  const VerifiedEntry *found =
      impl->variants[follows ? impl->lastForward->first : 0].findEntry(entry);
  if (!found)
    return inputs;
  for (uint32_t index : found->inputs) {
    const format::Buffer &buffer = *found->entry->buffers()->Get(index);
    inputs.push_back({std::string(text(buffer.name())), buffer.dtype()});
    for (uint32_t axis : items(buffer.shape())) {
      const format::Extent &extent = *found->entry->extents()->Get(axis);
      inputs.back().shape.push_back(extent.op() == format::ExtentOp::Constant
                                        ? std::optional(extent.lhs())
                                        : std::nullopt);
    }
  }
  return inputs;
}

bool Session::hasEntry(std::string_view entry) const {
  return impl->variants.front().findEntry(entry) != nullptr;
}

bool Session::takesShapes(std::string_view entry,
                          const NamedTensors &inputs) const {
  const VerifiedEntry *found = impl->variants.front().findEntry(entry);
  return found && Extents(getRank()).bindInputs(*found, inputs).ok();
}

absl::StatusOr<NamedTensors> Session::call(std::string_view entry,
                                           const NamedTensors &inputs) {
  return impl->call({entry, inputs});
}

Tensor Session::prefetch(DType dtype, std::vector<int64_t> shape,
                         const FillTensor &fill) {
  return impl->device->prefetch(dtype, std::move(shape), fill);
}

absl::StatusOr<std::vector<CommandTiming>>
Session::profile(std::string_view entry, const NamedTensors &inputs) {
  std::vector<CommandTiming> timings;
  ABSL_RETURN_IF_ERROR(impl->call({entry, inputs, &timings}).status());
  return timings;
}

std::vector<std::string>
Session::getUpdatedStates(format::StateKind kind) const {
  std::vector<std::string> names;
  for (StateInfo &state : getStates())
    if (state.updated && state.kind == kind)
      names.push_back(std::move(state.name));
  return names;
}

std::vector<StateInfo> Session::getStates() const {
  return impl->shared.states.describe();
}

std::vector<std::string> Session::getUsedStates(std::string_view entry) const {
  std::set<std::string> names;
  for (const auto &variant : impl->variants)
    if (const VerifiedEntry *found = variant.findEntry(entry))
      for (const BufferUse &use : found->uses)
        if (use.state)
          names.emplace(text(use.state->name()));
  return {names.begin(), names.end()};
}

absl::StatusOr<StateInfo> Session::getState(std::string_view name) const {
  return impl->shared.states.describe(name);
}

absl::StatusOr<Tensor> Session::readState(std::string_view name) {
  ABSL_RETURN_IF_ERROR(impl->enter());
  return impl->shared.states.read(name);
}

absl::Status Session::writeState(std::string_view name, const Tensor &value) {
  ABSL_RETURN_IF_ERROR(impl->enter());
  markWeightsChanged();
  return impl->shared.states.write(name, value);
}

uint64_t Session::getCallCount() const { return impl->shared.control.call; }

void Session::setCallCount(uint64_t count) {
  impl->shared.control.call = count;
}

uint64_t Session::getSeed() const { return impl->shared.control.seed; }

void Session::setSeed(uint64_t seed) { impl->shared.control.seed = seed; }

int64_t Session::getPeakBytes() const {
  return impl->device->getUsage().peak + impl->shared.states.getBorrowedBytes();
}

//===----------------------------------------------------------------------===//
// Ranks
//===----------------------------------------------------------------------===//

Rank Session::getRank() const { return impl->shared.rank; }

absl::Status Session::sumOverRanks(std::span<double> values) {
  if (getRank().size == 1)
    return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(impl->enter());
  Device &device = *impl->device;
  std::span bytes = std::as_writable_bytes(values);
  if (!impl->mailbox || impl->mailbox->getSize() < std::ssize(bytes)) {
    ABSL_ASSIGN_OR_RETURN(impl->mailbox, device.allocate(std::ssize(bytes)));
  }
  DevicePointer address = impl->mailbox->getAddress();
  ABSL_RETURN_IF_ERROR(device.write(address, bytes));
  ABSL_RETURN_IF_ERROR(device.exchange(
      {.arrays = {{address, address, std::ssize(values), DType::F64}}}));
  ABSL_RETURN_IF_ERROR(device.read(bytes, address));
  return device.synchronize();
}

static constexpr std::string_view kAgreedPayload = "headwater/agreed";

absl::Status Session::agreeOn(const absl::Status &status) {
  auto [rank, ranks] = getRank();
  if (ranks == 1)
    return status;
  // An error travels as its code followed by its letters.
  std::vector<double> lengths(ranks);
  lengths[rank] = status.ok() ? 0 : double(1 + status.message().size());
  ABSL_RETURN_IF_ERROR(sumOverRanks(lengths));
  auto first = std::ranges::find_if(lengths, std::identity());
  if (first == lengths.end())
    return absl::OkStatus();
  std::vector<double> letters(static_cast<size_t>(*first));
  if (first == lengths.begin() + rank) {
    letters.front() = status.raw_code();
    std::ranges::copy(status.message(), letters.begin() + 1);
  }
  ABSL_RETURN_IF_ERROR(sumOverRanks(letters));
  absl::Status agreed(static_cast<absl::StatusCode>(letters.front()),
                      std::string(letters.begin() + 1, letters.end()));
  agreed.SetPayload(kAgreedPayload, {});
  return agreed;
}

bool Session::isAgreed(const absl::Status &status) {
  return status.GetPayload(kAgreedPayload).has_value();
}

absl::Status Session::requireSame(std::string_view text,
                                  std::string_view otherwise) {
  double own = static_cast<uint32_t>(absl::ComputeCrc32c(text));
  double first = getRank().index == 0 ? own : 0;
  ABSL_RETURN_IF_ERROR(sumOverRanks({&first, 1}));
  return agreeOn(own == first ? absl::OkStatus()
                              : absl::FailedPreconditionError(otherwise));
}

//===----------------------------------------------------------------------===//
// Sharing the device with the caller
//===----------------------------------------------------------------------===//

absl::Status Session::bindStates(const NamedTensors &values) {
  markWeightsChanged();
  return impl->shared.states.bind(values);
}

void Session::markWeightsChanged() { ++impl->shared.weightVersion; }

void Session::setStream(void *stream) { impl->stream = stream; }

absl::StatusOr<NamedTensors>
Session::launch(std::string_view entry, NamedTensors inputs, int64_t frame) {
  if (entry == kForwardEntry)
    return impl->launchForward(inputs, impl->frames[frame]);
  if (entry == kBackwardEntry)
    return impl->launchBackward(std::move(inputs), impl->frames[frame]);
  return impl->call({entry, inputs, nullptr, /*isLaunch=*/true});
}

absl::Status Session::copy(std::span<const Transfer> transfers) {
  ABSL_RETURN_IF_ERROR(impl->enter());
  for (const Transfer &transfer : transfers)
    ABSL_RETURN_IF_ERROR(impl->device->copy(transfer));
  return impl->leave();
}

absl::Status Session::wait() { return impl->wait(); }

absl::Status Session::releaseMemory(std::span<const int64_t> kept) {
  ABSL_RETURN_IF_ERROR(wait());
  impl->shared.arena->release();
  for (auto &[number, frame] : impl->frames) {
    if (!frame.arena || std::ranges::count(kept, number) != 0)
      continue;
    frame.arena->release();
    frame.values.clear();
  }
  return absl::OkStatus();
}
