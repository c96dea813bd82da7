#include "Recognize/LibraryAttention.h"
#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Model.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace headwater::graph;

static constexpr int64_t kAlignment = 8, kMaxUnequalHeadSize = 128;

/// Above a limit, cuDNN takes keys and values of different sizes only in the
/// sizes of multi-head latent attention.
static bool mayDiffer(int64_t querySize, int64_t valueSize) {
  return std::max(querySize, valueSize) <= kMaxUnequalHeadSize ||
         (querySize == 192 && valueSize == 128);
}

static bool hasHugeElement(ConstantOp constant, double least) {
  return llvm::any_of(constant.getValue().getValues<APFloat>(),
                      [&](const APFloat &element) {
                        return std::abs(element.convertToDouble()) > -least;
                      });
}

bool headwater::graph::mayHide(Value addend, double least) {
  SetVector<Value> sources;
  sources.insert(addend);
  for (size_t next = 0; next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    if (!op) {
      auto argument = cast<BlockArgument>(sources[next]);
      if (!isa<func::FuncOp>(argument.getOwner()->getParentOp()) ||
          getRole(argument) != Role::Parameter)
        return true;
      continue;
    }
    if (auto constant = dyn_cast<ConstantOp>(op);
        constant && hasHugeElement(constant, least))
      return true;
    if (isa<LogOp, OpaqueOp>(op) || op->getNumRegions())
      return true;
    if (isa<MatMulOp, TanhOp, SigmoidOp>(op) || op->hasTrait<Composite>() ||
        (isa<MaxOp>(op) && getSplat(op->getOperand(1)) >= least))
      continue;
    for (Value operand : op->getOperands())
      if (typeOf(operand).isFloat())
        sources.insert(operand);
  }
  return false;
}

static ArrayType withHeadSize(ArrayType type, Extent size) {
  Shape shape(type.getShape());
  shape.back() = size;
  return type.withShape(shape);
}

std::pair<ArrayType, ArrayType>
headwater::graph::getPaddedTypes(AttentionOp op) {
  ArrayType query = typeOf(op.getQuery()), value = typeOf(op.getValue());
  auto sizes = getConstants({query.getShape().back(), value.getShape().back()});
  if (!sizes)
    return {query, value};
  for (int64_t &size : *sizes)
    size = llvm::divideCeilSigned(size, kAlignment) * kAlignment;
  if (!mayDiffer(sizes->front(), sizes->back()))
    sizes->assign(2, *llvm::max_element(*sizes));
  return {withHeadSize(query, sizes->front()),
          withHeadSize(value, sizes->back())};
}

void headwater::graph::padHeads(AttentionOp op) {
  auto resize = [](Value array, ArrayType like) {
    return withHeadSize(typeOf(array), like.getShape().back());
  };
  GraphBuilder b(op);
  auto pad = [&](OpOperand &use, ArrayType like) {
    if (ArrayType type = resize(use.get(), like); type != use.get().getType())
      use.set(b.pad(use.get(), type.getShape(), Shape(type.getRank(), 0)));
  };
  auto [query, value] = getPaddedTypes(op);
  pad(op.getQueryMutable(), query);
  pad(op.getKeyMutable(), query);
  pad(op.getValueMutable(), value);

  Value result = op.getResult();
  Extent size = shapeOf(result).back();
  if (size == value.getShape().back())
    return;
  result.setType(resize(result, value));
  b.setInsertionPointAfter(op);
  Value cut = b.sliceAxis(result, rankOf(result) - 1, 0, size);
  result.replaceAllUsesExcept(cut, cut.getDefiningOp());
}

std::optional<StringRef>
headwater::graph::findLibraryObstacle(ArrayType query, ArrayType value,
                                      int64_t maxHeadSize) {
  if (query.getElementType().isF64())
    return "it is in float64";
  for (ArrayType operand : {query, value}) {
    std::optional<int64_t> size = operand.getExtent(3).getConstant();
    if (!size || *size == 0 || *size % kAlignment != 0)
      return "its head size is not a fixed multiple of 8";
    if (*size > maxHeadSize)
      return "its heads are too large";
    if (!operand.getExtent(2).isConstant())
      return "its number of heads is not fixed";
  }
  Extent querySize = query.getExtent(3), valueSize = value.getExtent(3);
  if (querySize != valueSize &&
      !mayDiffer(querySize.getOffset(), valueSize.getOffset()))
    return "its heads are too large";
  return std::nullopt;
}
