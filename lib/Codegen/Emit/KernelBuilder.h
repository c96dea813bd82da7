// Writes the function of a kernel so that the code reads like the formula. The
// headers of MLIR's standard dialects are slow to compile, and stay behind this
// one.

#ifndef HEADWATER_CODEGEN_EMIT_KERNELBUILDER_H
#define HEADWATER_CODEGEN_EMIT_KERNELBUILDER_H

#include "headwater/Codegen/Kernel.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"

#include <concepts>
#include <functional>

namespace headwater::codegen {

using graph::Extent;
class KernelBuilder;

/// A scalar or a vector in registers. Where the two meet, the scalar is spread.
struct Reg {
  KernelBuilder *builder = nullptr;
  mlir::Value value;
  /// Of integers. Booleans are unsigned.
  bool isUnsigned = false;

  explicit operator bool() const { return static_cast<bool>(value); }
  unsigned getLanes() const;
  /// The element type, as the Graph dialect spells it.
  mlir::Type getType() const;
  bool isFloat() const { return llvm::isa<mlir::FloatType>(getType()); }
  /// A scalar constant of the same type.
  template <typename Number>
  Reg like(Number number) const;
};
using Regs = llvm::SmallVector<Reg>;

/// An address, and what is known about the elements from there on.
struct Place {
  mlir::Value buffer;
  mlir::Type elementType;
  Reg position;
  /// A power of two that divides the position.
  unsigned alignment = 1;
};

// clang-format off
enum class Binary : uint8_t {
  Add, Sub, Mul, Div, Rem, Pow, And, Or, Xor, ShiftLeft, ShiftRight,
  Equal, Unequal, Less, LessOrEqual,
};
enum class Unary : uint8_t {
  Neg, Abs, Exp, Log, Sqrt, Tanh, Erf, Sin, Cos, Atan, Floor, Ceil, Round,
  Reciprocal,
};
// clang-format on

/// Registers hold half-precision floats as float32.
class KernelBuilder : private mlir::ImplicitLocOpBuilder {
public:
  /// Starts a function that takes this many inputs and outputs.
  KernelBuilder(mlir::ModuleOp module, unsigned buffers, bool isGpu);
  /// Returns the function.
  mlir::Operation *finish();

  using ImplicitLocOpBuilder::getContext;
  using ImplicitLocOpBuilder::getF32Type;
  using ImplicitLocOpBuilder::getF64Type;
  using ImplicitLocOpBuilder::getI1Type;
  using ImplicitLocOpBuilder::getI64Type;
  using ImplicitLocOpBuilder::getInsertionBlock;
  using ImplicitLocOpBuilder::getIntegerType;

  /// Lets math functions be as coarse as a half-precision result allows.
  void allowApproximation() { approximates = true; }

  // The function's arguments.
  mlir::Value getControl();
  mlir::Value getBuffer(unsigned index);
  Reg getBlock();
  Reg getFirstFault();
  /// A constant if it is one, and otherwise an argument.
  Reg get(Extent extent);
  Reg getArgument(Extent extent);
  llvm::ArrayRef<Extent> getArguments() const { return extents; }

  // Values.
  Reg constant(double value, mlir::Type type);
  Reg constant(int64_t value, mlir::Type type);
  /// The i64 vector 0, 1, 2, ...
  Reg getLaneNumbers(unsigned lanes);
  Reg apply(Binary kind, Reg lhs, Reg rhs);
  Reg apply(Unary kind, Reg input);
  /// Of floats, with NaN if either is, unless `ignoresNaN` lets it give either.
  Reg getExtreme(Reg lhs, Reg rhs, bool isMaximum, bool ignoresNaN = false);
  Reg select(Reg condition, Reg onTrue, Reg onFalse);
  /// Converts as `graph.cast` does.
  Reg convert(Reg input, mlir::Type type);
  Reg spread(Reg input, unsigned lanes);
  /// Joins scalars, or a power of two of vectors of one length.
  Reg pack(llvm::ArrayRef<Reg> parts);
  Regs unpack(Reg input);
  /// The vector of the given lanes.
  Reg permute(Reg input, llvm::ArrayRef<int32_t> lanes);

  // Memory.
  Caching caching = Caching::Usual;
  mlir::Value selectBuffer(Reg condition, mlir::Value onTrue,
                           mlir::Value onFalse);
  /// A variable of the thread's own, which starts as 0.
  Place allocateVariable(mlir::Type type);
  Reg load(const Place &place, unsigned lanes = 1);
  void store(const Place &place, Reg value);
  /// Of a scalar of 32 or 64 bits, or of an aligned vector of four float32.
  void addAtomically(const Place &place, Reg value);
  /// The maximum, of a signed integer of 32 or 64 bits.
  void raiseAtomically(const Place &place, Reg value);
  void updateAtomically(const Place &place,
                        llvm::function_ref<Reg(Reg)> update);

  // Control flow.
  using LoopBody = llvm::function_ref<Regs(Reg, llvm::ArrayRef<Reg>)>;
  /// The body maps the counter and the state to the next state.
  Regs loop(Reg begin, Reg end, Reg step, llvm::ArrayRef<Reg> state,
            LoopBody body);
  void loop(Reg begin, Reg end, Reg step, llvm::function_ref<void(Reg)> body);
  /// Has the loop that is being written pipelined, as `startLoadsEarly` says.
  /// The first `inputs` buffers are inputs.
  void loadAhead(unsigned inputs, llvm::ArrayRef<unsigned> slow);
  Reg branch(Reg condition, llvm::function_ref<Reg()> onTrue,
             llvm::function_ref<Reg()> onFalse);
  /// Gives what `update` does, or `state` if the condition does not hold.
  Regs updateIf(Reg condition, llvm::ArrayRef<Reg> state,
                llvm::function_ref<Regs()> update);
  /// A null condition always holds.
  void when(Reg condition, llvm::function_ref<void()> body);

  /// The block that holds the function's body.
  mlir::Block *getEntry() const { return entry; }
  /// Runs `emit` in a block that encloses the current one.
  Reg hoistTo(mlir::Block *block, llvm::function_ref<Reg()> emit);

  // What a GPU has.
  Reg getThread();
  void barrier();
  /// Waits only for the `threads` that are in the same `group`, of at most 15.
  void barrier(Reg group, unsigned threads);
  /// The value of the lane whose number differs by the bits of `mask`.
  Reg shuffleXor(Reg input, unsigned mask);
  mlir::Value allocateShared(mlir::Type elementType, unsigned count);
  unsigned getSharedBytes() const { return sharedBytes; }

private:
  Reg wrap(mlir::Value value, bool isUnsigned = false);
  Reg constant(mlir::TypedAttr attribute, bool isUnsigned);
  Reg bitcast(Reg input, mlir::Type type);
  Reg toStored(Reg value, mlir::Type type);
  Reg fromStored(Reg stored, mlir::Type type);

  mlir::Value getAddress(const Place &place);
  void await(llvm::ArrayRef<mlir::Value> loads);
  mlir::Value call(llvm::StringRef name, mlir::TypeRange results,
                   mlir::ValueRange arguments);

  mlir::ModuleOp module;
  bool isGpu;
  mlir::Block *entry;
  llvm::SmallVector<Extent> extents;
  llvm::DenseMap<Extent, mlir::Value> extentArguments;
  llvm::DenseMap<mlir::Attribute, mlir::Value> constants;
  /// Changes to the function that must wait until it is written.
  llvm::SmallVector<std::function<void()>, 1> rewrites;
  unsigned sharedBytes = 0;
  bool approximates = false;
};

template <typename Number>
Reg Reg::like(Number number) const {
  if constexpr (std::floating_point<Number>)
    return builder->constant(double{number}, getType());
  else
    return builder->constant(static_cast<int64_t>(number), getType());
}

#define HEADWATER_OPERATOR(NAME, KIND)                                         \
  inline Reg NAME(Reg lhs, Reg rhs) {                                          \
    return lhs.builder->apply(Binary::KIND, lhs, rhs);                         \
  }                                                                            \
  template <typename Number>                                                   \
    requires std::is_arithmetic_v<Number>                                      \
  Reg NAME(Reg lhs, Number rhs) {                                              \
    return NAME(lhs, lhs.like(rhs));                                           \
  }
HEADWATER_OPERATOR(operator+, Add)
HEADWATER_OPERATOR(operator-, Sub)
HEADWATER_OPERATOR(operator*, Mul)
HEADWATER_OPERATOR(operator/, Div)
HEADWATER_OPERATOR(operator%, Rem)
HEADWATER_OPERATOR(operator&, And)
HEADWATER_OPERATOR(operator|, Or)
HEADWATER_OPERATOR(operator^, Xor)
HEADWATER_OPERATOR(operator<<, ShiftLeft)
HEADWATER_OPERATOR(operator>>, ShiftRight)
HEADWATER_OPERATOR(operator<, Less)
HEADWATER_OPERATOR(operator<=, LessOrEqual)
HEADWATER_OPERATOR(equal, Equal)
HEADWATER_OPERATOR(unequal, Unequal)
#undef HEADWATER_OPERATOR

inline Reg where(Reg condition, Reg onTrue, Reg onFalse) {
  return condition.builder->select(condition, onTrue, onFalse);
}
/// Both give `rhs` if either is NaN.
inline Reg smaller(Reg lhs, Reg rhs) { return where(lhs < rhs, lhs, rhs); }
inline Reg larger(Reg lhs, Reg rhs) { return where(rhs < lhs, lhs, rhs); }

/// The conjunction of conditions, of which a null one always holds.
inline Reg both(Reg lhs, Reg rhs) {
  if (!lhs || !rhs)
    return lhs ? lhs : rhs;
  return lhs & rhs;
}

/// The same bits, which divide and compare as an unsigned integer.
inline Reg asUnsigned(Reg input) { return {input.builder, input.value, true}; }
/// Of integers that are not negative, which is cheaper.
inline Reg quotient(Reg lhs, Reg rhs) {
  return {lhs.builder, (asUnsigned(lhs) / rhs).value};
}
inline Reg remainder(Reg lhs, Reg rhs) {
  return {lhs.builder, (asUnsigned(lhs) % rhs).value};
}

} // namespace headwater::codegen

#endif // HEADWATER_CODEGEN_EMIT_KERNELBUILDER_H
