// Chooses which values are of half precision, much as PyTorch's autocast does.

#include "Precision/Bias.h"
#include "Recognize/LibraryAttention.h"
#include "headwater/Dialect/Graph/Names.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/DenseSet.h"

namespace headwater {
#define GEN_PASS_DECL_MIXPRECISIONPASS
#define GEN_PASS_DEF_MIXPRECISIONPASS
#include "Precision/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static bool isF32(Value value) {
  auto type = dyn_cast<ArrayType>(value.getType());
  return type && type.getElementType().isF32();
}

static bool isView(Operation *op) {
  return isa<ReshapeOp, TransposeOp, SliceOp>(op);
}

/// Whether each element of the result is an element of an operand, so that the
/// op commutes with rounding. So does its gradient, apart from sums of copies.
static bool onlySelects(Operation *op) {
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getKind() == Reduction::Max;
  return isView(op) || getReshaped(op->getResult(0)) ||
         isa<ConcatOp, PadOp, GatherOp, ReluOp, NegOp>(op);
}

/// Whether autocast runs `op` in the type of its operands.
static bool followsOperands(Operation *op) {
  if (auto norm = dyn_cast<NormalizeOp>(op)) // A batch norm.
    return llvm::is_contained(norm.getAxes(), 0);
  return onlySelects(op) || isa<BroadcastOp, AddOp, SubOp, MulOp, MaxOp, MinOp,
                                GeluOp, SigmoidOp, TanhOp, DropoutOp>(op);
}

namespace {

/// Rewrites one block from top to bottom. A value that becomes narrow is
/// replaced by a cast back to float32, which later ops look through.
class Mixer {
public:
  Mixer(Type half, Origins &origins) : half(half), origins(origins) {}

  void visit(Operation *op) {
    if (op->getNumResults() == 0 || !isF32(op->getResult(0)))
      return;
    Value result = op->getResult(0);
    if (isHeavy(op)) {
      products.insert(makeNarrow(op));
    } else if (addsBias(op)) {
      makeNarrow(op);
    } else if (half.isF16() && addsTap(op)) {
      // The sum of a window can overflow where its average does not.
      return;
    } else if (isPooling(op)) {
      makeNarrow(op);
    } else if (onlySelects(op) && hasOnlyWidenedOperands(op)) {
      bool isProduct =
          getReshaped(result) && isProductResult(op->getOperand(0));
      Value narrowed = makeNarrow(op);
      if (isProduct)
        products.insert(narrowed);
    } else if (followsOperands(op) && hasOnlyTolerantOperands(op) &&
               !isLayerScale(op) && !isOffset(op)) {
      // The residual stream of a convolutional net: it is stored, so it is
      // rounded. Anything else is left to fuse in float32.
      if (isa<AddOp>(op) && llvm::all_of(op->getOperands(), [&](Value operand) {
            return tolerant.contains(operand);
          }))
        makeNarrow(op);
      else
        tolerant.insert(result);
    }
  }

private:
  /// How many views a cast moves up through.
  static constexpr unsigned kMaxViews = 16;

  bool isHeavy(Operation *op) {
    auto matmul = dyn_cast<MatMulOp>(op);
    if (!matmul)
      return isa<AttentionOp, ConvOp, ConvTransposeOp, ConvKernelOp>(op);
    // The others compute the likes of rotary angles, which need every bit.
    Shape extents = matmul.getLabelExtents();
    return product(ArrayRef(extents).drop_front(rankOf(matmul))) != 1 &&
           origins.has(matmul, Origins::Weight);
  }

  Value getHalfSource(Value value) const {
    Value source = getWidened(value);
    return source && elementTypeOf(source) == half ? source : Value();
  }

  bool isProductResult(Value value) const {
    return products.contains(getHalfSource(value));
  }

  bool isChannelVector(Value value) {
    Value vector = getRepeatedVector(value);
    return vector && !origins.has(vector, Origins::Input);
  }

  bool addsBias(Operation *op) {
    auto isBias = [&](Value addend) {
      return isChannelVector(addend) && origins.has(addend, Origins::Weight);
    };
    auto add = dyn_cast<AddOp>(op);
    return add && ((isProductResult(add.getLhs()) && isBias(add.getRhs())) ||
                   (isProductResult(add.getRhs()) && isBias(add.getLhs())));
  }

  /// Whether `op` multiplies by a weight that no batch norm brings. Autocast
  /// widens the result, and a tiny scale relies on that.
  bool isLayerScale(Operation *op) {
    auto scales = [&](Value value, Value factor) {
      return getHalfSource(value) && isChannelVector(factor) &&
             origins.has(factor, Origins::Weight);
    };
    auto mul = dyn_cast<MulOp>(op);
    return mul && (scales(mul.getLhs(), mul.getRhs()) ||
                   scales(mul.getRhs(), mul.getLhs()));
  }

  /// Whether `op` adds a vector that is neither a product's bias nor a norm's.
  /// Autocast widens the result, which a large mean or a grid relies on.
  bool isOffset(Operation *op) {
    auto shifts = [&](Value value, Value term) {
      return !tolerant.contains(term) && !getSplat(term) &&
             !isa_and_present<MulOp, NormalizeOp>(
                 lookThrough<ReshapeOp>(value).getDefiningOp());
    };
    return isa<AddOp>(op) && (shifts(op->getOperand(0), op->getOperand(1)) ||
                              shifts(op->getOperand(1), op->getOperand(0)));
  }

  bool addsTap(Operation *op) const {
    Value tap = isa<AddOp>(op) ? getHalfSource(op->getOperand(1)) : Value();
    return tap && tap.getDefiningOp<SliceOp>();
  }

  /// Whether `op` divides a sum of taps by a number that half precision holds.
  bool isAverage(Operation *op) const {
    std::optional<double> number;
    if (isa<DivOp, MulOp>(op))
      number = getSplat(op->getOperand(1));
    Value sum = number ? getHalfSource(op->getOperand(0)) : Value();
    auto add = sum ? sum.getDefiningOp<AddOp>() : AddOp();
    auto tap = add ? add.getRhs().getDefiningOp<SliceOp>() : SliceOp();
    return tap &&
           llvm::any_of(tap.getSteps(),
                        [](int64_t step) { return step > 1; }) &&
           FloatAttr::get(half, *number).getValueAsDouble() == *number;
  }

  /// Whether `op` takes the taps of a maximum, chooses one of them, or gives an
  /// average. They are stored, so they are rounded.
  bool isPooling(Operation *op) const {
    if (isAverage(op))
      return true;
    if (auto choice = dyn_cast<WhereOp>(op)) {
      Value tap = getHalfSource(choice.getOnTrue());
      return tap && tap.getDefiningOp<SliceOp>() &&
             getSplat(choice.getOnFalse()) == 0;
    }
    auto pad = dyn_cast<PadOp>(op);
    return ((pad && getSplat(pad.getFill()) == -INFINITY) ||
            (isa<SliceOp>(op) && !getHalfSource(op->getOperand(0)))) &&
           tolerant.contains(op->getOperand(0));
  }

  bool hasOnlyWidenedOperands(Operation *op) const {
    return getHalfSource(op->getOperand(0)) &&
           llvm::all_of(op->getOperands(), [&](Value operand) {
             return !isF32(operand) || getHalfSource(operand) ||
                    getSplat(operand) == 0;
           });
  }

  bool hasOnlyTolerantOperands(Operation *op) {
    bool hasAny = false;
    for (Value operand : op->getOperands()) {
      if (tolerant.contains(operand))
        hasAny = true;
      else if (isF32(operand) && !isChannelVector(operand) &&
               !getSplat(operand))
        return false;
    }
    return hasAny;
  }

  /// A copy of `op` on narrow operands, with a narrow first result.
  Array cloneNarrow(GraphBuilder &b, Operation *op, unsigned depth) {
    // In half precision, a bias of finfo.min would become infinite.
    auto attention = dyn_cast<AttentionOp>(op);
    SmallVector<Value> operands =
        llvm::map_to_vector(op->getOperands(), [&](Value value) {
          bool staysWide =
              attention && (value == attention.getSinks() ||
                            (value == attention.getBias() && mayHide(value)));
          return staysWide ? value : narrow(b, value, depth);
        });
    return cloneWith(b, op, operands,
                     typeOf(op->getResult(0)).withElementType(half));
  }

  Value narrow(GraphBuilder &b, Value value, unsigned depth) {
    if (!isF32(value))
      return value;
    if (Value source = getHalfSource(value))
      return source;
    if (Value known = narrowed.lookup(value))
      return known;
    // A gather stays wide, since its gradient accumulates.
    Operation *op = value.getDefiningOp();
    bool movesUp = op && depth < kMaxViews &&
                   (isView(op) || isa<BroadcastOp, ConcatOp, PadOp>(op));
    Value result =
        movesUp ? cloneNarrow(b, op, depth + 1) : b.cast(value, half);
    return narrowed[value] = result;
  }

  Value makeNarrow(Operation *op) {
    GraphBuilder b(op);
    Value result = cloneNarrow(b, op, 0);
    SmallVector<Value> replacements(result.getDefiningOp()->getResults());
    replacements[0] = b.cast(result, b.getF32Type());
    op->replaceAllUsesWith(replacements);
    tolerant.insert(replacements[0]);
    return result;
  }

  Type half;
  Origins &origins;
  DenseMap<Value, Value> narrowed;
  /// The narrow results of products, to which a library can add a bias.
  DenseSet<Value> products;
  /// The float32 values that autocast would hold in half precision.
  DenseSet<Value> tolerant;
};

struct MixPrecision : headwater::impl::MixPrecisionPassBase<MixPrecision> {
  using Base::Base;

  void runOnOperation() override {
    if (type != "bf16" && type != "f16") {
      getOperation().emitError()
          << "cannot mix float32 with '" << type << "': choose bf16 or f16";
      return signalPassFailure();
    }
    for (StringRef pattern : except) {
      auto stopAtMatch = [&](Operation *op) {
        return comesFrom(op, pattern) ? WalkResult::interrupt()
                                      : WalkResult::advance();
      };
      if (!getOperation().walk(stopAtMatch).wasInterrupted())
        emitWarning(getOperation().getLoc())
            << "nothing is kept in float32 for '" << pattern
            << "': no such node is computed";
    }
    Builder builder(&getContext());
    Type half = type == "f16" ? builder.getF16Type() : builder.getBF16Type();
    Origins origins;
    getOperation().walk([&](Block *block) {
      Mixer mixer(half, origins);
      for (Operation &op : *block)
        if (!comesFromAny(&op, except))
          mixer.visit(&op);
    });
    eraseDeadOps(getOperation());
  }
};

} // namespace
