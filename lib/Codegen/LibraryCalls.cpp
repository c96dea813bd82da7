#include "LibraryCalls.h"

#include "headwater/Dialect/Plan/Plan.h"
#include "headwater/Dialect/Plan/Ranks.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

static constexpr int64_t kLeadingAxes[] = {0, 1, 2};

/// Where batch, head and position are among the axes of attention's operands.
static constexpr int64_t kHeadMajorAxes[] = {0, 2, 1};

static format::MatmulT describeMatmul(plan::MatmulOp op, Operands &operands) {
  format::MatmulT call;
  ArrayRef<Extent> shape = shapeOf(op.getResult());
  call.batch = operands.getExtent(shape[0]);
  call.m = operands.getExtent(shape[1]);
  call.n = operands.getExtent(shape[2]);
  call.k = operands.getExtent(shapeOf(op.getLhs())[2]);
  call.lhs = operands.getView(op.getLhs(), kLeadingAxes);
  call.rhs = operands.getView(op.getRhs(), kLeadingAxes);
  call.result = operands.getView(op.getResult(), kLeadingAxes);
  call.scale = static_cast<float>(op.getScale());
  call.bias = operands.getAddress(op.getBias());
  call.addend = operands.getAddress(op.getAddend());
  call.gelu = operands.getAddress(op.getGelu());
  call.exact_gelu = op.getExactGelu();
  call.slope_at = operands.getAddress(op.getSlopeAt());
  call.column_sums = operands.getAddress(op.getColumnSums());
  call.allow_tf32 = op.getAllowTf32();
  return call;
}

static format::CollectiveT describeCollective(plan::CollectiveOp op,
                                              Operands &operands) {
  format::CollectiveT call;
  call.kind = op.getKind() == plan::kSum ? format::CollectiveKind::Sum
              : op.getKind() == plan::kGather
                  ? format::CollectiveKind::Gather
                  : format::CollectiveKind::SumShards;
  for (auto [source, target, whole] :
       llvm::zip(op.getSources(), op.getTargets(), op.getWholes())) {
    bool staysInWhole =
        op.getKind() == plan::kSumShards && !plan::isShard(target);
    format::CollectiveArrayT &array = appendTo(call.arrays);
    array.source = operands.getAddress(source);
    array.target = operands.getAddress(
        target, staysInWhole ? plan::getShardStart(typeOf(whole)) : 0);
    array.count = typeOf(whole).getNumElements().getOffset();
  }
  return call;
}

static format::ConvolutionT describeConvolution(plan::ConvolutionOp op,
                                                Operands &operands) {
  format::ConvolutionT call;
  for (auto [part, value] : llvm::enumerate(op.getArrays())) {
    bool isResult = value == op.getResult();
    if (isResult)
      call.result = static_cast<format::ConvolutionPart>(part);
    Axes axes = getAxes(rankOf(value));
    if (!isResult || !op.getChannelsFirst())
      std::rotate(axes.begin() + 1, axes.end() - 1, axes.end());
    format::ConvolutionViewT &array = appendTo(call.arrays);
    array.view = operands.getView(value, axes);
    for (Extent size : select(shapeOf(value), axes))
      array.shape.push_back(operands.getExtent(size));
  }
  call.strides = op.getStrides().vec();
  call.dilations = op.getDilations().vec();
  for (Extent pad : op.getPads())
    call.pads.push_back(operands.getExtent(pad));
  call.groups = op.getGroups();
  call.allow_tf32 = op.getAllowTf32();
  return call;
}

/// A view of a bias or its gradient, which repeats along the axes of extent 1.
static std::unique_ptr<format::ViewT> getBiasView(Value bias,
                                                  Operands &operands) {
  std::unique_ptr<format::ViewT> view = operands.getView(bias, kLeadingAxes);
  for (int axis : {0, 1})
    if (bias && shapeOf(bias)[axis] == 1)
      view->strides[axis] = operands.getExtent(0);
  return view;
}

/// What an attention and its gradient have in common.
template <typename Op>
static format::AttentionT describeAttention(Op op, Value result,
                                            Operands &operands) {
  format::AttentionT call;
  ArrayRef<Extent> query = shapeOf(op.getQuery()), key = shapeOf(op.getKey());
  Extent batch = query[0], queryLength = query[1], keyLength = key[1];
  if (op.getQueryStarts()) {
    batch = shapeOf(op.getQueryStarts())[0] - 1;
    call.query_capacity = operands.getExtent(queryLength);
    call.key_capacity = operands.getExtent(keyLength);
    queryLength = op.getMaxLengths()->front();
    keyLength = op.getMaxLengths()->back();
    if (std::optional<Extent> unpadded = op.getUnpadded())
      call.unpadded = operands.getExtent(*unpadded);
  }
  call.batch = operands.getExtent(batch);
  call.query_heads = operands.getExtent(query[2]);
  call.key_heads = operands.getExtent(key[2]);
  call.query_length = operands.getExtent(queryLength);
  call.key_length = operands.getExtent(keyLength);
  call.head_size = operands.getExtent(query[3]);
  call.value_size = operands.getExtent(shapeOf(op.getValue())[3]);
  call.scale = static_cast<float>(op.getScale());
  call.causal = op.getCausal();
  if (std::optional<ArrayRef<Extent>> window = op.getWindow()) {
    call.window_before = operands.getExtent(window->front());
    call.window_after = operands.getExtent(window->back());
  }
  call.alibi_slopes = op.getAlibiSlopes().value_or(ArrayRef<float>()).vec();
  if (std::optional<int64_t> stream = op.getDropoutStream()) {
    call.dropout_ratio = static_cast<float>(op.getDropoutRatio());
    call.dropout_stream = *stream;
  }

  call.query = operands.getView(op.getQuery(), kHeadMajorAxes);
  call.key = operands.getView(op.getKey(), kHeadMajorAxes);
  call.value = operands.getView(op.getValue(), kHeadMajorAxes);
  call.result = operands.getView(result, kHeadMajorAxes);
  call.log_sum_exp = operands.getAddress(op.getLogSumExp());
  call.bias = getBiasView(op.getBias(), operands);
  call.key_lengths = operands.getAddress(op.getKeyLengths());
  call.query_starts = operands.getAddress(op.getQueryStarts());
  call.key_starts = operands.getAddress(op.getKeyStarts());
  return call;
}

static format::AttentionT describeGradient(AttentionGradOp op,
                                           Operands &operands) {
  format::AttentionT call = describeAttention(op, op.getOutput(), operands);
  call.result_grad = operands.getView(op.getOutputGrad(), kHeadMajorAxes);
  call.query_grad = operands.getView(op.getQueryGrad(), kHeadMajorAxes);
  call.key_grad = operands.getView(op.getKeyGrad(), kHeadMajorAxes);
  call.value_grad = operands.getView(op.getValueGrad(), kHeadMajorAxes);
  call.bias_grad = getBiasView(op.getBiasGrad(), operands);
  return call;
}

template <typename Op>
static bool isInLibraryForm(Op op) {
  auto hasAdjacentElements = [](Value operand) {
    return rankOf(operand) < 4 || shapeOf(operand)[3] == 1 ||
           getStrides(operand)[3] == 1;
  };
  return !op.getMask() && !op.getKeep() &&
         (!op.getQueryStarts() || op.getMaxLengths()) &&
         llvm::all_of(op->getOperands(), hasAdjacentElements);
}

LogicalResult codegen::describeLibraryCall(Operation *op, Operands &operands,
                                           format::OperationUnion &call) {
  auto forward = dyn_cast<AttentionOp>(op);
  auto backward = dyn_cast<AttentionGradOp>(op);
  if (auto matmul = dyn_cast<plan::MatmulOp>(op))
    call.Set(describeMatmul(matmul, operands));
  else if (auto convolution = dyn_cast<plan::ConvolutionOp>(op))
    call.Set(describeConvolution(convolution, operands));
  else if (auto collective = dyn_cast<plan::CollectiveOp>(op))
    call.Set(describeCollective(collective, operands));
  else if (forward && isInLibraryForm(forward))
    call.Set(describeAttention(forward, forward.getResult(), operands));
  else if (backward && isInLibraryForm(backward))
    call.Set(describeGradient(backward, operands));
  else
    return op->emitOpError("cannot run: it is no kernel and no library's call");
  return success();
}
