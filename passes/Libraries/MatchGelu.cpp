#include "MatchGelu.h"

#include "headwater/Dialect/Plan/Locality.h"
#include "headwater/Dialect/Plan/Plan.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

template <typename Op>
static Op getOnlyUser(Value value) {
  return value && value.hasOneUse() ? dyn_cast<Op>(*value.user_begin()) : Op();
}

static bool widens(Operation *op) {
  return isa_and_present<CastOp>(op) && elementTypeOf(op->getResult(0)).isF32();
}

/// `value`, and its casts to float32.
static SmallVector<Value> getWidenings(Value value) {
  SmallVector<Value> values = {value};
  for (Operation *user : value.getUsers())
    if (widens(user))
      values.push_back(user->getResult(0));
  return values;
}

/// `value` with the type of `like`, if that is all that it is used as.
static Value getRounded(Value value, Value like) {
  if (value.getType() == like.getType())
    return value;
  auto cast = getOnlyUser<CastOp>(value);
  return cast && cast.getType() == like.getType() ? cast : Value();
}

GeluMatch headwater::matchGelu(Value product, bool mayBeExact) {
  for (Value input : getWidenings(product))
    for (Operation *user : input.getUsers()) {
      auto gelu = dyn_cast<GeluOp>(user);
      if (!gelu || !(mayBeExact || gelu.getApproximate()))
        continue;
      Value value = getRounded(gelu, product);
      if (value && llvm::all_of(value.getUsers(), llvm::IsaPred<MatMulOp>))
        return {.value = value, .isExact = !gelu.getApproximate()};
    }
  return {};
}

GeluMatch headwater::matchGeluSlope(Value product) {
  Value factor = product;
  if (auto cast = getOnlyUser<CastOp>(product); widens(cast))
    factor = cast;
  auto times = getOnlyUser<MulOp>(factor);
  if (!times)
    return {};
  auto slope = (times.getLhs() == factor ? times.getRhs() : times.getLhs())
                   .getDefiningOp<GeluSlopeOp>();
  if (!slope)
    return {};
  Value input = slope.getInput();
  if (Operation *cast = input.getDefiningOp(); widens(cast))
    input = cast->getOperand(0);
  // Any other input might not have been stored.
  auto source = input.getDefiningOp<ReshapeOp>();
  if (input.getType() != product.getType() ||
      !(source ? source.getInput() : input).getDefiningOp<plan::MatmulOp>())
    return {};
  return {getRounded(times, product), input, !slope.getApproximate()};
}

SmallVector<ReduceOp> headwater::findColumnSums(Value value, Extent columns) {
  SmallVector<ReduceOp> sums;
  for (Value input : getWidenings(value))
    for (Operation *user : input.getUsers())
      if (auto sum = dyn_cast<ReduceOp>(user);
          sum && sum.getKind() == Reduction::Sum &&
          llvm::equal(sum.getAxes(), getAxes(std::ssize(sum.getAxes()))) &&
          plan::countOf(sum) == columns)
        sums.push_back(sum);
  return sums;
}
