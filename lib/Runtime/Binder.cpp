// Resolves the extents and addresses of commands, and checks their bounds.

#include "Binder.h"

#include "headwater/Runtime/KernelAbi.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

using namespace headwater;
using namespace headwater::format;

namespace {
using Arguments = flatbuffers::Vector<const Argument *>;
using Sizes = std::array<int64_t, 3>;

class Binder {
public:
  Binder(const Entry &entry, const Extents &extents,
         std::span<const BoundBuffer> buffers, DevicePointer control)
      : entry(entry), extents(extents), buffers(buffers), control(control) {}

  absl::StatusOr<BoundStage> bind(Device &device, const Stage &stage);

private:
  void check(bool condition, std::string_view otherwise) {
    if (!condition && problem.empty())
      problem = otherwise;
  }

  int64_t getCount(uint32_t extent) {
    check(extents[extent] >= 0, "a size or stride is negative");
    return std::max<int64_t>(extents[extent], 0);
  }

  DType getType(uint32_t buffer) const {
    return entry.buffers()->Get(buffer)->dtype();
  }
  DType getType(const View *view) const {
    return view ? getType(view->address()->buffer()) : DType::Invalid;
  }

  DevicePointer getPointer(uint32_t buffer, uint32_t offset) const {
    return buffers[buffer].address +
           extents[offset] * getByteWidth(getType(buffer));
  }

  /// Resolves the start of rows of `rowSize` elements, laid out by `strides`.
  DevicePointer bindAddress(const Address *address, int64_t rowSize,
                            std::span<const int64_t> sizes = {},
                            std::span<const int64_t> strides = {});
  BoundView bindView(const View *view, Sizes sizes, int64_t rowSize = 1);
  BoundView bindMatrix(const View *view, Sizes sizes);
  ConvolutionArray bindArray(const ConvolutionView &array);

  /// Appends the arguments of a launch to `words`, and returns its traffic.
  template <typename Op>
  int64_t bindArguments(const Op &op, std::vector<uint64_t> &words);

  /// These return nothing for a command with no work.
  std::optional<BoundCommand> bindOperation(const Command &command);
  std::optional<BoundCommand> bindLaunch(const Launch &op);
  std::optional<BoundCommand> bindGroup(const GroupLaunch &op);
  std::optional<BoundCommand> bindMatmul(const Matmul &op);
  std::optional<BoundCommand> bindAttention(const Attention &op);
  std::optional<BoundCommand> bindConvolution(const Convolution &op);
  /// The other ranks may have work for this one, even if it has none.
  BoundCollective bindCollective(const Collective &op);

  absl::Status uploadTables(Device &device, BoundStage &stage);

  const Entry &entry;
  const Extents &extents;
  std::span<const BoundBuffer> buffers;
  DevicePointer control;
  std::vector<uint64_t> tables;
  uint32_t collectives = 0;
  std::string_view problem;
};
} // namespace

DevicePointer Binder::bindAddress(const Address *address, int64_t rowSize,
                                  std::span<const int64_t> sizes,
                                  std::span<const int64_t> strides) {
  if (!address)
    return 0;
  if (rowSize == 0 || std::ranges::count(sizes, 0) != 0)
    return buffers[address->buffer()].address;
  unsigned __int128 end = getCount(address->offset());
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    end += static_cast<unsigned __int128>(sizes[axis] - 1) * strides[axis];
  check(end + rowSize <= buffers[address->buffer()].size /
                             getByteWidth(getType(address->buffer())),
        "an operand reaches outside its buffer");
  return getPointer(address->buffer(), address->offset());
}

BoundView Binder::bindView(const View *view, Sizes sizes, int64_t rowSize) {
  if (!view)
    return {};
  Sizes strides;
  for (uint32_t axis = 0; axis < strides.size(); ++axis)
    strides[axis] = getCount(view->strides()->Get(axis));
  return {bindAddress(view->address(), rowSize, sizes, strides), strides};
}

/// The stride of an axis of size 1 means nothing, but libraries check it.
BoundView Binder::bindMatrix(const View *view, Sizes sizes) {
  BoundView bound = bindView(view, sizes);
  auto [batch, rows, columns] = sizes;
  auto &[batchStride, rowStride, columnStride] = bound.strides;
  if (rows == 0 || columns == 0) {
    bound.strides = {0, std::max<int64_t>(columns, 1), 1};
  } else if ((columnStride == 1 || columns == 1) &&
             (rowStride >= columns || rows == 1)) {
    bound.strides = {batchStride, std::max(rowStride, columns), 1};
  } else {
    check((rowStride == 1 || rows == 1) && columnStride >= rows,
          "a matrix is neither row-major nor column-major");
    rowStride = 1;
  }
  if (batch == 1)
    batchStride = 0;
  return bound;
}

template <typename Op>
int64_t Binder::bindArguments(const Op &op, std::vector<uint64_t> &words) {
  int64_t bytes = 0;
  for (const Argument *argument : items(op.arguments())) {
    if (argument->kind() == ArgumentKind::Extent) {
      words.push_back(extents[argument->value()]);
      continue;
    }
    words.push_back(getPointer(argument->buffer(), argument->value()));
    bytes += buffers[argument->buffer()].size;
  }
  return op.traffic() ? std::min(getCount(*op.traffic()), bytes) : bytes;
}

std::optional<BoundCommand> Binder::bindLaunch(const Launch &op) {
  BoundLaunch bound{op.kernel(), getCount(op.blocks()), {control}};
  if (bound.blocks == 0)
    return std::nullopt;
  bound.bytes = bindArguments(op, bound.words);
  return bound;
}

std::optional<BoundCommand> Binder::bindGroup(const GroupLaunch &op) {
  std::vector<const GroupMember *> members;
  size_t stride = 1;
  for (const GroupMember *member : items(op.members())) {
    if (getCount(member->blocks()) == 0)
      continue;
    members.push_back(member);
    stride = std::max<size_t>(stride, 1 + items(member->arguments()).size());
  }
  if (members.empty())
    return std::nullopt;

  // The table's address is added once all tables are known.
  BoundLaunch bound{
      op.kernel(), 0, {control, tables.size() * sizeof(uint64_t)}};
  tables.insert(tables.end(), {members.size(), stride, 0});
  for (const GroupMember *member : members) {
    check(!__builtin_add_overflow(bound.blocks, extents[member->blocks()],
                                  &bound.blocks),
          "a group has too many blocks");
    tables.push_back(bound.blocks);
  }
  for (const GroupMember *member : members) {
    size_t rowEnd = tables.size() + stride;
    tables.push_back(member->body());
    bound.bytes += bindArguments(*member, tables);
    tables.resize(rowEnd);
  }
  return bound;
}

std::optional<BoundCommand> Binder::bindMatmul(const Matmul &op) {
  int64_t batch = getCount(op.batch());
  int64_t m = getCount(op.m()), n = getCount(op.n()), k = getCount(op.k());
  if (batch == 0 || m == 0 || n == 0)
    return std::nullopt;
  BoundView result = bindMatrix(op.result(), {batch, m, n});
  check(batch == 1 || result.strides[0] > 0, "a matmul's results overlap");
  check((!op.gelu() && !op.slope_at()) ||
            (result.strides[2] == 1 && result.strides[1] == n &&
             (batch == 1 || result.strides[0] / n == m)),
        "a matmul has a gelu, but its result is not dense");
  auto isFresh = [&](const Address *address) {
    return !address || buffers[address->buffer()].isFresh;
  };
  auto bindLikeResult = [&](const Address *address) {
    return bindAddress(address, 1, Sizes{batch, m, n}, result.strides);
  };
  // A dense result that fits its buffer has a count of rows that fits too.
  int64_t parts = op.column_sums() && problem.empty()
                      ? (batch * m - 1) / kSummedRows + 1
                      : 0;
  return BoundMatmul{.batch = batch,
                     .m = m,
                     .n = n,
                     .k = k,
                     .operandType = getType(op.lhs()),
                     .resultType = getType(op.result()),
                     .lhs = bindMatrix(op.lhs(), {batch, m, k}),
                     .rhs = bindMatrix(op.rhs(), {batch, k, n}),
                     .result = result,
                     .scale = op.scale(),
                     .bias = bindAddress(op.bias(), n),
                     .addend = bindLikeResult(op.addend()),
                     .allowTf32 = op.allow_tf32(),
                     .mayOverwriteResult = isFresh(op.result()->address()) &&
                                           isFresh(op.gelu()) &&
                                           isFresh(op.column_sums()),
                     .gelu = bindLikeResult(op.gelu()),
                     .slopeAt = bindLikeResult(op.slope_at()),
                     .columnSums = bindAddress(op.column_sums(), parts * n),
                     .exactGelu = op.exact_gelu()};
}

/// Makes an ordinary batch of packed sequences that are all whole, since cuDNN
/// is faster without their starts and lengths.
static void unpack(BoundAttention &op) {
  for (BoundView *view : {&op.query, &op.result, &op.queryGrad, &op.resultGrad})
    view->strides[0] = op.queryLength * view->strides[2];
  for (BoundView *view : {&op.key, &op.value, &op.keyGrad, &op.valueGrad})
    view->strides[0] = op.keyLength * view->strides[2];
  op.queryStarts = op.keyStarts = op.keyLengths = 0;
}

std::optional<BoundCommand> Binder::bindAttention(const Attention &op) {
  const auto &slopes = items(op.alibi_slopes());
  BoundAttention bound{.batch = getCount(op.batch()),
                       .queryHeads = getCount(op.query_heads()),
                       .keyHeads = getCount(op.key_heads()),
                       .queryLength = getCount(op.query_length()),
                       .keyLength = getCount(op.key_length()),
                       .headSize = getCount(op.head_size()),
                       .valueSize = getCount(op.value_size()),
                       .dtype = getType(op.query()),
                       .biasType = getType(op.bias()),
                       .biasGradType = getType(op.bias_grad()),
                       .scale = op.scale(),
                       .causal = op.causal(),
                       .alibiSlopes = {slopes.begin(), slopes.end()},
                       .dropoutRatio = op.dropout_ratio(),
                       .dropoutStream = op.dropout_stream(),
                       .control = control};
  auto getReach = [&](std::optional<uint32_t> extent, int64_t length) {
    int64_t reach = extent ? getCount(*extent) : 0;
    return reach < length ? reach : 0;
  };
  bound.windowBefore = getReach(op.window_before(), bound.queryLength);
  if (!bound.causal)
    bound.windowAfter = getReach(op.window_after(), bound.keyLength);
  if (bound.queryHeads == 0)
    return std::nullopt;
  check(bound.keyHeads > 0 && bound.queryHeads % bound.keyHeads == 0 &&
            (slopes.empty() || slopes.size() == bound.queryHeads),
        "an attention's heads and slopes do not match");

  Sizes rows = {bound.batch, bound.queryHeads, bound.queryLength};
  Sizes queries = rows, keys = {bound.batch, bound.keyHeads, bound.keyLength};
  if (op.query_starts()) {
    bound.queryCapacity = getCount(op.query_capacity());
    bound.keyCapacity = getCount(op.key_capacity());
    queries = {1, bound.queryHeads, bound.queryCapacity};
    keys = {1, bound.keyHeads, bound.keyCapacity};
    bound.queryStarts = bindAddress(op.query_starts(), 1,
                                    Sizes{bound.batch, 2, 1}, Sizes{1, 1, 0});
    bound.keyStarts = bindAddress(op.key_starts(), 1, Sizes{bound.batch, 2, 1},
                                  Sizes{1, 1, 0});
  }
  bound.query = bindView(op.query(), queries, bound.headSize);
  bound.queryGrad = bindView(op.query_grad(), queries, bound.headSize);
  bound.key = bindView(op.key(), keys, bound.headSize);
  bound.keyGrad = bindView(op.key_grad(), keys, bound.headSize);
  bound.value = bindView(op.value(), keys, bound.valueSize);
  bound.valueGrad = bindView(op.value_grad(), keys, bound.valueSize);
  bound.result = bindView(op.result(), queries, bound.valueSize);
  bound.resultGrad = bindView(op.result_grad(), queries, bound.valueSize);
  bound.bias = bindView(op.bias(), rows, bound.keyLength);
  bound.biasGrad = bindView(op.bias_grad(), rows, bound.keyLength);
  bound.keyLengths = bindAddress(op.key_lengths(), bound.batch);

  std::optional<int64_t> rowCount = getCheckedSize(DType::U8, rows);
  check(rowCount.has_value(), "an attention has too many rows");
  bound.logSumExp = bindAddress(op.log_sum_exp(), rowCount.value_or(0));

  auto isFilled = [&](int64_t capacity, int64_t length) {
    return static_cast<__int128>(bound.batch) * length == capacity;
  };
  if (bound.isPacked() && op.unpadded() && getCount(*op.unpadded()) != 0 &&
      problem.empty() && isFilled(bound.queryCapacity, bound.queryLength) &&
      isFilled(bound.keyCapacity, bound.keyLength))
    unpack(bound);
  return bound;
}

ConvolutionArray Binder::bindArray(const ConvolutionView &array) {
  ConvolutionArray bound;
  const View &view = *array.view();
  uint32_t rank = array.shape()->size();
  for (uint32_t axis = 0; axis < rank; ++axis) {
    bound.sizes[axis] = getCount(array.shape()->Get(axis));
    bound.strides[axis] = getCount(view.strides()->Get(axis));
  }
  if (!getCheckedSize(DType::U8, bound.sizes)) {
    check(false, "a convolution's array is too large");
    return {};
  }
  bound.address = bindAddress(view.address(), 1, bound.sizes, bound.strides);
  // Libraries tell the layout by all strides, even those of single elements.
  int64_t dense = 1;
  for (uint32_t step = 0; step < rank && problem.empty(); ++step) {
    uint32_t axis = step == 0 ? 1 : (step + 1 < rank ? rank - step : 0);
    if (bound.sizes[axis] == 1)
      bound.strides[axis] = dense;
    dense = std::max(dense, bound.sizes[axis] * bound.strides[axis]);
  }
  return bound;
}

std::optional<BoundCommand> Binder::bindConvolution(const Convolution &op) {
  BoundConvolution bound;
  bound.result = static_cast<BoundConvolution::Part>(op.result());
  bound.spatialAxes = static_cast<int>(op.pads()->size());
  bound.groups = op.groups();
  for (int axis = 0; axis < bound.spatialAxes; ++axis) {
    bound.strides[axis] = op.strides()->Get(axis);
    bound.dilations[axis] = op.dilations()->Get(axis);
    bound.pads[axis] = extents[op.pads()->Get(axis)];
  }
  for (uint32_t part = 0; part < std::size(bound.arrays); ++part)
    bound.arrays[part] = bindArray(*op.arrays()->Get(part));
  const auto &[input, kernel, output] = bound.arrays;
  check(input.sizes[0] == output.sizes[0] &&
            input.sizes[1] % bound.groups == 0 &&
            input.sizes[1] / bound.groups == kernel.sizes[1] &&
            output.sizes[1] == kernel.sizes[0] &&
            kernel.sizes[0] % bound.groups == 0,
        "a convolution's batches or channels do not match");

  const View *result = op.arrays()->Get(bound.result)->view();
  bound.dtype = getType(result);
  bound.allowTf32 = op.allow_tf32();
  bound.mayOverwriteResult = buffers[result->address()->buffer()].isFresh;
  if (bound.arrays[bound.result].count() == 0)
    return std::nullopt;
  return bound;
}

BoundCollective Binder::bindCollective(const Collective &op) {
  BoundCollective bound{.kind = op.kind(), .number = collectives++};
  for (const CollectiveArray *array : items(op.arrays())) {
    auto bindSide = [&](const Address *side, CollectiveKind asShard) {
      return bindAddress(side,
                         op.kind() == asShard
                             ? extents.getRank().getShard(array->count()).length
                             : array->count());
    };
    bound.arrays.push_back(
        {bindSide(array->source(), CollectiveKind::Gather),
         bindSide(array->target(), CollectiveKind::SumShards), array->count(),
         getType(array->source()->buffer())});
  }
  return bound;
}

std::optional<BoundCommand> Binder::bindOperation(const Command &command) {
  if (const Launch *launch = command.operation_as_Launch())
    return bindLaunch(*launch);
  if (const GroupLaunch *group = command.operation_as_GroupLaunch())
    return bindGroup(*group);
  if (const Matmul *matmul = command.operation_as_Matmul())
    return bindMatmul(*matmul);
  if (const Convolution *convolution = command.operation_as_Convolution())
    return bindConvolution(*convolution);
  if (const Collective *collective = command.operation_as_Collective())
    return bindCollective(*collective);
  if (const Wait *wait = command.operation_as_Wait())
    return BoundWait{wait->collective()};
  return bindAttention(*command.operation_as_Attention());
}

absl::Status Binder::uploadTables(Device &device, BoundStage &stage) {
  if (tables.empty())
    return absl::OkStatus();
  auto bytes = std::as_bytes(std::span(tables));
  ABSL_ASSIGN_OR_RETURN(stage.tables, device.allocate(std::ssize(bytes)));
  DevicePointer base = stage.tables->getAddress();
  for (size_t i = 0; i < stage.commands.size(); ++i)
    if (stage.sources[i]->operation_as_GroupLaunch())
      std::get<BoundLaunch>(stage.commands[i]).words[1] += base;
  return device.write(base, bytes);
}

absl::StatusOr<BoundStage> Binder::bind(Device &device, const Stage &stage) {
  BoundStage bound;
  for (const Command *command : stage.commands) {
    if (std::optional<BoundCommand> operation = bindOperation(*command)) {
      bound.commands.push_back(std::move(*operation));
      bound.sources.push_back(command);
    }
    if (!problem.empty())
      return absl::InvalidArgumentError(
          fmt::format("cannot run '{}': {}{}", text(command->label()), problem,
                      extents.describeSymbols()));
  }
  for (const Guard *guard : stage.guards)
    bound.guards.push_back(bindAddress(guard->address(), 1));
  for (const ReadExtent *read : stage.reads)
    bound.reads.push_back(bindAddress(read->address(), 1));
  if (!problem.empty())
    return damagedProgram(problem);
  ABSL_RETURN_IF_ERROR(uploadTables(device, bound));
  return bound;
}

absl::StatusOr<BoundStage>
headwater::bindStage(Device &device, const Entry &entry, const Stage &stage,
                     const Extents &extents,
                     std::span<const BoundBuffer> buffers,
                     DevicePointer control) {
  return Binder(entry, extents, buffers, control).bind(device, stage);
}

//===----------------------------------------------------------------------===//
// Profiles
//===----------------------------------------------------------------------===//

static int64_t getWidth(DType dtype) {
  return static_cast<int64_t>(getByteWidth(dtype));
}

static CommandTiming describe(const BoundMatmul &op) {
  auto getOrder = [](const BoundView &view) {
    return view.strides[2] == 1 ? 'N' : 'T';
  };
  auto getCopies = [&](const BoundView &view) {
    return view.strides[0] ? op.batch : 1;
  };
  int64_t operands =
      op.k * (op.m * getCopies(op.lhs) + op.n * getCopies(op.rhs));
  int64_t results =
      op.batch * op.m * op.n * (1 + !!op.addend + !!op.gelu + !!op.slopeAt);
  return {.kind = "matmul",
          .name = fmt::format(
              "{} batch={} m={} n={} k={} {}{}{} -> {}{}{}{}",
              getName(op.operandType), op.batch, op.m, op.n, op.k,
              getOrder(op.lhs), getOrder(op.rhs), getOrder(op.result),
              getName(op.resultType), op.bias ? " bias" : "",
              op.addend ? " addend" : "",
              op.gelu ? " gelu" : (op.slopeAt ? " gelu's slope" : "")),
          .bytes = operands * getWidth(op.operandType) +
                   results * getWidth(op.resultType),
          .flops = 2 * op.batch * op.m * op.n * op.k};
}

static CommandTiming describe(const BoundAttention &op) {
  int64_t queries =
      op.isPacked() ? op.queryCapacity : op.batch * op.queryLength;
  int64_t keys = op.isPacked() ? op.keyCapacity : op.batch * op.keyLength;
  int64_t width = op.headSize + op.valueSize;
  int64_t elements = (queries * op.queryHeads + keys * op.keyHeads) * width;
  int64_t scores = queries * op.queryHeads * keys /
                   std::max<int64_t>(op.batch, 1) / (op.causal ? 2 : 1);
  if (op.windowBefore != 0 && (op.causal || op.windowAfter != 0))
    scores = std::min(scores, queries * op.queryHeads *
                                  (op.windowBefore + op.windowAfter));
  // The backward pass computes the scores again, and four more products.
  int64_t products = op.isBackward() ? 2 * width + op.headSize : width;
  return {
      .kind = "attention",
      .name = fmt::format(
          "attention {} {} batch={} heads={} queries={} keys={} size={}{}{}",
          op.isBackward() ? "backward" : "forward", getName(op.dtype), op.batch,
          op.queryHeads, op.queryLength, op.keyLength, op.headSize,
          op.isPacked() ? " packed" : "", op.hasWindow() ? " windowed" : ""),
      .bytes = elements * getWidth(op.dtype) * (op.isBackward() ? 2 : 1),
      .flops = 2 * scores * products};
}

static CommandTiming describe(const BoundConvolution &op) {
  constexpr std::string_view names[] = {"input", "kernel", "output"};
  auto join = [&](const int64_t *values, int more) {
    return fmt::join(values, values + op.spatialAxes + more, "x");
  };
  const auto &[input, kernel, output] = op.arrays;
  return {.kind = "convolution",
          .name = fmt::format("{} {} of {} * {} stride={} groups={}",
                              getName(op.dtype), names[op.result],
                              join(input.sizes, 2), join(kernel.sizes, 2),
                              join(op.strides, 0), op.groups),
          .bytes = (input.count() + kernel.count() + output.count()) *
                   getWidth(op.dtype),
          .flops = op.getFlops()};
}

static CommandTiming describe(const BoundCollective &op) {
  constexpr std::string_view names[] = {"sum", "sum_shards", "gather"};
  CommandTiming timing{.kind = "collective",
                       .name = std::string(names[fmt::underlying(op.kind)])};
  for (const BoundCollective::Array &array : op.arrays)
    timing.bytes += array.count * getWidth(array.dtype);
  return timing;
}

CommandTiming headwater::describeCommand(const BoundCommand &command,
                                         const Variant &variant,
                                         const Command &source) {
  CommandTiming timing{};
  if (const auto *launch = std::get_if<BoundLaunch>(&command)) {
    timing.kind = "kernel";
    timing.name = text(variant.kernels()->Get(launch->kernel)->name());
    timing.bytes = launch->bytes;
  } else if (const auto *matmul = std::get_if<BoundMatmul>(&command)) {
    timing = describe(*matmul);
  } else if (const auto *conv = std::get_if<BoundConvolution>(&command)) {
    timing = describe(*conv);
  } else if (const auto *collective = std::get_if<BoundCollective>(&command)) {
    timing = describe(*collective);
  } else if (std::holds_alternative<BoundWait>(command)) {
    timing = {.kind = "collective", .name = "wait"};
  } else {
    timing = describe(std::get<BoundAttention>(command));
  }
  timing.label = text(source.label());
  return timing;
}
