// Verifies a program, and splits its entries into stages.

#include "Verifier.h"

#include "headwater/Runtime/Convolution.h"
#include "headwater/Runtime/KernelAbi.h"

#include <absl/crc/crc32c.h>
#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <cstring>

using namespace headwater;
using namespace headwater::format;

/// No tensor is larger, so that the sizes of all buffers can be summed.
static constexpr int64_t kMaxTensorBytes = int64_t{1} << 44;

/// FlatBuffers' verifier lets a vector of 64-bit numbers lie on any boundary of
/// four bytes.
template <typename T>
static bool isAligned(const flatbuffers::Vector<T> *field) {
  return items(field).empty() ||
         reinterpret_cast<uintptr_t>(field->Data()) % alignof(int64_t) == 0;
}

namespace {
/// What `appendChecksum` adds. FlatBuffers ignores bytes at the end.
struct Trailer {
  uint32_t checksum;
  std::array<char, 8> tag = {'H', 'W', 'C', 'R', 'C', '3', '2', 'C'};
};

using StatesByName = std::map<std::string_view, const State *>;

/// Walks an entry in execution order, and remembers the first problem.
class EntryVerifier {
public:
  EntryVerifier(const Variant &variant, const StatesByName &states,
                const Entry &entry)
      : variant(variant), states(states), entry(entry),
        buffers(items(entry.buffers())), extents(items(entry.extents())),
        result{.entry = &entry} {}

  absl::StatusOr<VerifiedEntry> verify();

private:
  bool check(bool condition, std::string_view otherwise) {
    if (!condition && problem.empty())
      problem = otherwise;
    return condition;
  }

  void splitIntoStages();
  std::vector<uint32_t> getSymbolStages();
  void verifyExtents();
  void verifyBuffers();
  void verifyStage(const Stage &current);

  void verifyOperation(const Command &command);
  void verifyArguments(const flatbuffers::Vector<const Argument *> *arguments);
  void verifyMatmul(const Matmul &op);
  void verifyAttention(const Attention &op);
  void verifyConvolution(const Convolution &op);
  void verifyCollective(const Collective &op);

  void useExtent(uint32_t extent);
  void useOptionalExtent(std::optional<uint32_t> extent) {
    if (extent)
      useExtent(*extent);
  }
  void useKernel(uint32_t kernel);
  /// These return the buffer's type; Invalid for an absent operand.
  DType useBuffer(uint32_t index);
  DType useAddress(const Address *address);
  DType useView(const View *view, size_t rank = 3);

  const Variant &variant;
  const StatesByName &states;
  const Entry &entry;
  const flatbuffers::Vector<flatbuffers::Offset<Buffer>> &buffers;
  const flatbuffers::Vector<const Extent *> &extents;
  VerifiedEntry result;
  std::string problem;

  uint32_t stage = 0;
  uint32_t tick = 0;
  bool inCommand = false;
  /// How many collectives have begun, and how many have ended.
  uint32_t started = 0, ended = 0;
};
} // namespace

absl::Status headwater::damagedProgram(std::string_view problem) {
  return absl::DataLossError(fmt::format(
      "the program is damaged: {}\nnote: compile it again", problem));
}

std::optional<int64_t>
headwater::getCheckedSize(DType dtype, std::span<const int64_t> shape) {
  auto size = static_cast<int64_t>(getByteWidth(dtype));
  bool empty = false;
  for (int64_t extent : shape) {
    empty |= extent == 0;
    if (extent < 0 ||
        __builtin_mul_overflow(size, std::max<int64_t>(extent, 1), &size))
      return std::nullopt;
  }
  if (empty)
    return 0;
  return size <= kMaxTensorBytes ? std::optional(size) : std::nullopt;
}

std::vector<int64_t> headwater::getShape(const State &state) {
  return {items(state.shape()).begin(), items(state.shape()).end()};
}

static bool isOneOf(DType dtype, std::initializer_list<DType> allowed) {
  return std::ranges::find(allowed, dtype) != allowed.end();
}

static bool isFloat(DType dtype) {
  return isOneOf(dtype, {DType::F32, DType::F16, DType::BF16});
}

//===----------------------------------------------------------------------===//
// Uses
//===----------------------------------------------------------------------===//

void EntryVerifier::useExtent(uint32_t extent) {
  if (check(extent < extents.size(), "an extent does not exist"))
    check(result.extentStages[extent] <= stage,
          "an extent is used before its symbols are bound");
}

void EntryVerifier::useKernel(uint32_t kernel) {
  check(kernel < items(variant.kernels()).size(), "a kernel does not exist");
}

DType EntryVerifier::useBuffer(uint32_t index) {
  if (!check(index < buffers.size(), "a buffer does not exist"))
    return DType::Invalid;
  const Buffer &buffer = *buffers[index];
  BufferUse &use = result.uses[index];
  if (use.stage == kNoStage) {
    use.stage = stage;
    use.firstTick = tick;
    for (uint32_t extent : items(buffer.shape()))
      useExtent(extent);
  }
  use.lastTick = tick;

  uint32_t command = tick - stage;
  if (inCommand && buffer.kind() == BufferKind::Temporary &&
      (command < buffer.first_use() || command > buffer.last_use()))
    check(false, fmt::format("command {} uses buffer {} outside its lifetime",
                             command, index));
  if (use.state && use.state->kind() == StateKind::Derived)
    result.refreshStage = std::min(result.refreshStage, stage);
  if (use.state && use.state->updated())
    result.firstWritingStage = std::min(result.firstWritingStage, stage);
  return buffer.dtype();
}

DType EntryVerifier::useAddress(const Address *address) {
  if (!address)
    return DType::Invalid;
  useExtent(address->offset());
  return useBuffer(address->buffer());
}

DType EntryVerifier::useView(const View *view, size_t rank) {
  if (!view)
    return DType::Invalid;
  check(view->address() && items(view->strides()).size() == rank,
        "a view lacks an address or a stride for each axis");
  for (uint32_t stride : items(view->strides()))
    useExtent(stride);
  return useAddress(view->address());
}

//===----------------------------------------------------------------------===//
// Commands
//===----------------------------------------------------------------------===//

void EntryVerifier::verifyArguments(
    const flatbuffers::Vector<const Argument *> *arguments) {
  for (const Argument *argument : items(arguments)) {
    useExtent(argument->value());
    if (argument->kind() == ArgumentKind::Address)
      useBuffer(argument->buffer());
    else
      check(argument->kind() == ArgumentKind::Extent,
            "an argument is of an unknown kind");
  }
}

void EntryVerifier::verifyMatmul(const Matmul &op) {
  for (uint32_t extent : {op.batch(), op.m(), op.n(), op.k()})
    useExtent(extent);
  DType operandType = useView(op.lhs()), resultType = useView(op.result());
  check(isFloat(operandType) && useView(op.rhs()) == operandType &&
            isOneOf(resultType, {operandType, DType::F32}),
        "a matmul's operands are missing or of the wrong types");
  for (const Address *term : {op.bias(), op.addend(), op.gelu(), op.slope_at()})
    check(!term || useAddress(term) == resultType,
          "a matmul's bias, addend or gelu is not of the result's type");
  check(!op.gelu() || !op.slope_at(), "a matmul has a gelu and its slope");
  check(!op.column_sums() ||
            (op.slope_at() && useAddress(op.column_sums()) == DType::F32),
        "a matmul's column sums have no slope, or are not float32");
}

void EntryVerifier::verifyAttention(const Attention &op) {
  for (uint32_t extent :
       {op.batch(), op.query_heads(), op.key_heads(), op.query_length(),
        op.key_length(), op.head_size(), op.value_size()})
    useExtent(extent);
  check(op.dropout_ratio() >= 0 && op.dropout_ratio() < 1,
        "an attention's dropout ratio is not in [0, 1)");

  DType dtype = useView(op.query());
  bool typed = isFloat(dtype);
  for (const View *view : {op.key(), op.value(), op.result()})
    typed &= useView(view) == dtype;
  for (const View *view :
       {op.result_grad(), op.query_grad(), op.key_grad(), op.value_grad()})
    typed &= useView(view) == (op.result_grad() ? dtype : DType::Invalid);
  for (const View *view : {op.bias(), op.bias_grad()})
    typed &= !view || isFloat(useView(view));
  for (const Address *counts :
       {op.key_lengths(), op.query_starts(), op.key_starts()})
    typed &= !counts || useAddress(counts) == DType::I32;
  if (op.log_sum_exp() || op.result_grad())
    typed &= useAddress(op.log_sum_exp()) == DType::F32;
  check(typed, "an attention's operands are missing or of the wrong types");

  check(!op.bias_grad() || (op.bias() && op.result_grad()),
        "an attention has a bias gradient but no bias or result gradient");
  check(!op.query_starts() == !op.key_starts(),
        "an attention packs only its queries or only its keys");
  useOptionalExtent(op.window_before());
  useOptionalExtent(op.window_after());
  if (op.query_starts()) {
    useExtent(op.query_capacity());
    useExtent(op.key_capacity());
    useOptionalExtent(op.unpadded());
  }
}

void EntryVerifier::verifyConvolution(const Convolution &op) {
  size_t axes = items(op.pads()).size();
  if (!check(op.result() <= ConvolutionPart::MAX &&
                 items(op.arrays()).size() == 3 && axes >= 1 &&
                 axes <= kMaxSpatialAxes &&
                 items(op.strides()).size() == axes &&
                 items(op.dilations()).size() == axes &&
                 isAligned(op.strides()) && isAligned(op.dilations()),
             "a convolution lacks an array, or a setting for an axis"))
    return;
  auto isStep = [](int64_t value) { return value >= 1 && value <= INT32_MAX; };
  check(isStep(op.groups()) &&
            std::all_of(op.strides()->begin(), op.strides()->end(), isStep) &&
            std::all_of(op.dilations()->begin(), op.dilations()->end(), isStep),
        "a convolution's groups, strides or dilations are out of range");
  for (uint32_t extent : *op.pads())
    useExtent(extent);
  DType dtype = useView(op.arrays()->Get(0)->view(), axes + 2);
  for (const ConvolutionView *array : *op.arrays()) {
    check(isFloat(dtype) && useView(array->view(), axes + 2) == dtype &&
              items(array->shape()).size() == axes + 2,
          "a convolution's arrays are of the wrong types or ranks");
    for (uint32_t extent : items(array->shape()))
      useExtent(extent);
  }
}

void EntryVerifier::verifyCollective(const Collective &op) {
  check(op.kind() <= CollectiveKind::MAX && stage + 1 == result.stages.size(),
        "a collective is of an unknown kind, or precedes a guard or a read");
  result.collectives += fmt::format(";{}", fmt::underlying(op.kind()));
  for (const CollectiveArray *array : items(op.arrays())) {
    DType dtype = useAddress(array->source());
    check(dtype != DType::Invalid && useAddress(array->target()) == dtype &&
              (op.kind() == CollectiveKind::Gather ||
               isOneOf(dtype, {DType::F32, DType::F64})) &&
              getCheckedSize(dtype, std::array{array->count()}),
          "a collective's arrays are missing, or of the wrong types or sizes");
    result.collectives +=
        fmt::format(" {}:{}", fmt::underlying(dtype), array->count());
  }
  ++started;
}

void EntryVerifier::verifyOperation(const Command &command) {
  if (const Launch *launch = command.operation_as_Launch()) {
    useKernel(launch->kernel());
    useExtent(launch->blocks());
    useOptionalExtent(launch->traffic());
    verifyArguments(launch->arguments());
  } else if (const GroupLaunch *group = command.operation_as_GroupLaunch()) {
    useKernel(group->kernel());
    for (const GroupMember *member : items(group->members())) {
      useExtent(member->blocks());
      useOptionalExtent(member->traffic());
      verifyArguments(member->arguments());
    }
  } else if (const Matmul *matmul = command.operation_as_Matmul()) {
    verifyMatmul(*matmul);
  } else if (const Attention *attention = command.operation_as_Attention()) {
    verifyAttention(*attention);
  } else if (const auto *convolution = command.operation_as_Convolution()) {
    verifyConvolution(*convolution);
  } else if (const Collective *collective = command.operation_as_Collective()) {
    verifyCollective(*collective);
    result.collectives += text(command.label());
  } else if (const Wait *wait = command.operation_as_Wait()) {
    if (check(wait->collective() < started, "a wait has no collective"))
      ended = wait->collective() + 1;
    for (uint32_t buffer : items(wait->buffers()))
      useBuffer(buffer);
  } else {
    check(false, "a command is of an unknown kind");
  }
}

//===----------------------------------------------------------------------===//
// Entries
//===----------------------------------------------------------------------===//

void EntryVerifier::splitIntoStages() {
  std::vector<Stage> &stages = result.stages;
  stages.emplace_back();
  auto closeStage = [&] {
    if (!stages.back().guards.empty() || !stages.back().reads.empty())
      stages.emplace_back();
  };
  for (const Node *node : items(entry.nodes())) {
    if (const Segment *segment = node->action_as_Segment()) {
      closeStage();
      for (const Command *command : items(segment->commands()))
        stages.back().commands.push_back(command);
    } else if (const ReadExtent *read = node->action_as_ReadExtent()) {
      stages.back().reads.push_back(read);
    } else if (const Guard *guard = node->action_as_Guard()) {
      stages.back().guards.push_back(guard);
      result.refreshStage = stages.size();
    } else {
      check(false, "a node is of an unknown kind");
    }
  }
  closeStage();
}

std::vector<uint32_t> EntryVerifier::getSymbolStages() {
  std::vector<uint32_t> stages(items(entry.symbols()).size(), kNoStage);
  for (uint32_t i = 0; i < stages.size(); ++i)
    if (std::string_view name = text(entry.symbols()->Get(i));
        name == kRankSymbol || name == kRanksSymbol)
      stages[i] = 0;
  for (const Buffer *buffer : buffers) {
    if (buffer->kind() != BufferKind::Input)
      continue;
    for (uint32_t axis : items(buffer->shape()))
      if (axis < extents.size() && extents[axis]->op() == ExtentOp::Symbol &&
          static_cast<uint64_t>(extents[axis]->lhs()) < stages.size())
        stages[extents[axis]->lhs()] = 0;
  }
  for (uint32_t i = 0; i < result.stages.size(); ++i)
    for (const ReadExtent *read : result.stages[i].reads)
      if (check(read->symbol() < stages.size() &&
                    stages[read->symbol()] == kNoStage,
                "a read binds a symbol that is missing or bound already"))
        stages[read->symbol()] = i + 1;
  return stages;
}

void EntryVerifier::verifyExtents() {
  std::vector<uint32_t> symbolStages = getSymbolStages();
  std::vector<uint32_t> &stages = result.extentStages;
  auto lookup = [&](const std::vector<uint32_t> &table, uint64_t index) {
    return check(index < table.size(), "an extent's operand does not exist")
               ? table[index]
               : kNoStage;
  };
  for (const Extent *extent : extents) {
    check(extent->op() <= ExtentOp::MAX, "an extent is of an unknown kind");
    if (extent->op() == ExtentOp::Constant)
      stages.push_back(0);
    else if (extent->op() == ExtentOp::Symbol)
      stages.push_back(lookup(symbolStages, extent->lhs()));
    else
      stages.push_back(std::max(lookup(stages, extent->lhs()),
                                lookup(stages, extent->rhs())));
  }
  for (const Requirement *requirement : items(entry.requirements()))
    check(std::max(requirement->lhs(), requirement->rhs()) < extents.size(),
          "a requirement's extent does not exist");
}

void EntryVerifier::verifyBuffers() {
  result.uses.resize(buffers.size());
  for (uint32_t i = 0; i < buffers.size(); ++i) {
    const Buffer &buffer = *buffers[i];
    check(buffer.kind() <= BufferKind::MAX && getByteWidth(buffer.dtype()) != 0,
          "a buffer is of an unknown kind or type");
    if (buffer.kind() == BufferKind::Input) {
      result.inputs.push_back(i);
      useBuffer(i);
    } else if (buffer.kind() == BufferKind::Output) {
      result.outputs.push_back(i);
    } else if (buffer.kind() == BufferKind::State) {
      auto state = states.find(text(buffer.name()));
      if (check(state != states.end() &&
                    state->second->dtype() == buffer.dtype(),
                "a buffer matches no state"))
        result.uses[i].state = state->second;
    }
  }
}

void EntryVerifier::verifyStage(const Stage &current) {
  inCommand = true;
  for (const Command *command : current.commands) {
    verifyOperation(*command);
    ++tick;
  }
  inCommand = false;
  for (const Guard *guard : current.guards)
    check(useAddress(guard->address()) == DType::Bool,
          "a guard does not read a bool");
  for (const ReadExtent *read : current.reads)
    check(useAddress(read->address()) == DType::I64,
          "an extent is not read from an int64");
  if (&current == &result.stages.back())
    for (uint32_t output : result.outputs)
      useBuffer(output);
  ++tick;
}

absl::StatusOr<VerifiedEntry> EntryVerifier::verify() {
  splitIntoStages();
  verifyExtents();
  verifyBuffers();
  for (; stage < result.stages.size(); ++stage) {
    result.stages[stage].firstTick = tick;
    verifyStage(result.stages[stage]);
  }
  check(ended == started, "a collective never ends");
  if (!problem.empty())
    return damagedProgram(
        fmt::format("in entry '{}', {}", text(entry.name()), problem));
  return std::move(result);
}

//===----------------------------------------------------------------------===//
// Programs
//===----------------------------------------------------------------------===//

static absl::StatusOr<VerifiedVariant> verifyVariant(const Variant &variant) {
  StatesByName states;
  for (const State *state : items(variant.states()))
    if (!isAligned(state->shape()) || state->kind() > StateKind::MAX ||
        getByteWidth(state->dtype()) == 0 ||
        !getCheckedSize(state->dtype(), getShape(*state)) ||
        (state->sharded() && state->kind() != StateKind::Optimizer) ||
        !states.emplace(text(state->name()), state).second)
      return damagedProgram(fmt::format("state '{}' is ill-formed or repeated",
                                        text(state->name())));

  const auto &images = items(variant.images());
  for (const Kernel *kernel : items(variant.kernels()))
    if (kernel->image() >= images.size() ||
        kernel->offset() >= items(images[kernel->image()]->data()).size() ||
        kernel->threads() < 1 || kernel->threads() > 1024)
      return damagedProgram(
          fmt::format("kernel '{}' is ill-formed", text(kernel->name())));

  VerifiedVariant result{.variant = &variant};
  for (const Entry *entry : items(variant.entries())) {
    if (!isAligned(entry->extents()))
      return damagedProgram("an entry's extents are not aligned");
    ABSL_ASSIGN_OR_RETURN(result.entries.emplace_back(),
                          EntryVerifier(variant, states, *entry).verify());
  }
  return result;
}

static Trailer makeTrailer(std::span<const uint8_t> bytes) {
  return {static_cast<uint32_t>(absl::ComputeCrc32c(
      {reinterpret_cast<const char *>(bytes.data()), bytes.size()}))};
}

void headwater::appendChecksum(ProgramBytes &program) {
  auto bytes =
      std::bit_cast<std::array<uint8_t, sizeof(Trailer)>>(makeTrailer(program));
  program.insert(program.end(), bytes.begin(), bytes.end());
}

static bool hasWrongChecksum(std::span<const uint8_t> bytes) {
  Trailer stored{};
  size_t size = bytes.size() - sizeof(stored);
  std::memcpy(&stored, &bytes[size], sizeof(stored));
  return stored.tag == Trailer().tag &&
         stored.checksum != makeTrailer(bytes.first(size)).checksum;
}

absl::StatusOr<VerifiedProgram>
headwater::verifyProgram(const ProgramBytes &bytes) {
  if (bytes.size() < sizeof(Trailer) ||
      bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !ProgramBufferHasIdentifier(bytes.data()))
    return absl::InvalidArgumentError(
        "not a Headwater program\nnote: `headwater compile` makes one");
  if (hasWrongChecksum(bytes))
    return damagedProgram("its checksum is wrong");
  flatbuffers::Verifier::Options limits;
  limits.max_tables = bytes.size() / sizeof(flatbuffers::soffset_t);
  flatbuffers::Verifier verifier(bytes.data(), bytes.size(), limits);
  if (!VerifyProgramBuffer(verifier))
    return damagedProgram("it is truncated or its structure is broken");

  const Program &program = *GetProgram(bytes.data());
  if (program.version() == 0 || program.version() > kProgramVersion)
    return absl::FailedPreconditionError(fmt::format(
        "the program has format version {}, but this runtime reads 1 to {}\n"
        "note: use a newer Headwater, or compile the model with this one",
        program.version(), kProgramVersion));
  if (program.target() > Target::MAX || items(program.variants()).empty())
    return damagedProgram("it has no variant, or an unknown target");

  VerifiedProgram result{.program = &program};
  for (const Variant *variant : items(program.variants())) {
    ABSL_ASSIGN_OR_RETURN(result.variants.emplace_back(),
                          verifyVariant(*variant));
  }
  return result;
}
