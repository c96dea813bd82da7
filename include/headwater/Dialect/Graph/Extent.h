// Symbolic sizes, such as `batch * (sequence - 1)`.

#ifndef HEADWATER_DIALECT_GRAPH_EXTENT_H
#define HEADWATER_DIALECT_GRAPH_EXTENT_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"

#include <cstdint>
#include <optional>
#include <string>

namespace mlir {
class AsmParser;
} // namespace mlir

namespace headwater::graph {

struct ExtentAtom;
struct ExtentPolynomial;

/// A constant times a product of atoms.
struct ExtentTerm {
  int64_t coefficient;
  llvm::SmallVector<const ExtentAtom *, 2> factors;
};

/// An integer expression over named symbols. It is a polynomial in canonical
/// form, so equal polynomials compare equal, and it is as cheap to copy as a
/// pointer. Unequal extents may still have the same value at run time.
///
/// Coefficients saturate, so that ONNX's INT64_MAX can stand for "to the end".
class Extent {
public:
  /// No symbol is larger than this.
  static constexpr int64_t kMaxSymbol = int64_t{1} << 40;

  // NOLINTNEXTLINE(google-explicit-constructor): integers are extents.
  Extent(int64_t value = 0) : offset(value) {}

  /// The length of an input's axis, which is at least 1.
  static Extent symbol(llvm::StringRef name);
  /// A value that depends on data, and may be 0. It prints as `?name`.
  static Extent count(llvm::StringRef name);
  static Extent get(const ExtentAtom *atom);

  bool isConstant() const { return !polynomial; }
  std::optional<int64_t> getConstant() const {
    return polynomial ? std::nullopt : std::optional(offset);
  }
  /// The atom that this extent consists of, if it is nothing more.
  const ExtentAtom *getAtom() const;
  /// Whether this is a bare symbol or count.
  bool isSymbol() const;

  /// The extent is `getOffset()` plus the sum of `getTerms()`.
  int64_t getOffset() const { return offset; }
  llvm::ArrayRef<ExtentTerm> getTerms() const;

  /// Calls `visit` on each symbol and count, perhaps more than once.
  void walkSymbols(llvm::function_ref<void(Extent)> visit) const;

  /// Rebuilds the expression from the leaves up, with `replace` applied to each
  /// atom.
  Extent substitute(llvm::function_ref<Extent(Extent)> replace) const;

  /// The value, given that of each symbol by name. Division by zero gives zero.
  int64_t evaluate(llvm::function_ref<int64_t(llvm::StringRef)> lookup) const;

  /// The value at a typical size, for comparing costs.
  double estimate() const;

  std::string str() const;

  friend bool operator==(Extent lhs, Extent rhs) = default;
  friend Extent operator+(Extent lhs, Extent rhs);
  friend Extent operator-(Extent lhs, Extent rhs);
  friend Extent operator*(Extent lhs, Extent rhs);
  friend Extent operator-(Extent extent) { return 0 - extent; }
  Extent &operator+=(Extent other) { return *this = *this + other; }
  Extent &operator-=(Extent other) { return *this = *this - other; }
  Extent &operator*=(Extent other) { return *this = *this * other; }

  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks this name up.
  friend llvm::hash_code hash_value(Extent extent) {
    return llvm::hash_combine(extent.offset, extent.polynomial);
  }

  /// The sum of `terms`, in any order.
  static Extent sum(llvm::SmallVector<ExtentTerm> terms);

private:
  int64_t offset;
  const ExtentPolynomial *polynomial = nullptr;
};

/// What a polynomial cannot look into. Atoms are uniqued and never freed.
struct ExtentAtom {
  enum class Kind : uint8_t { Symbol, Count, FloorDiv, Min, Max };
  Kind kind;
  /// Of a symbol or count.
  std::string name;
  /// Of the other kinds.
  Extent lhs, rhs;
  /// The printed form, which also orders atoms.
  std::string text;
};

using Shape = llvm::SmallVector<Extent, 4>;

Extent floorDiv(Extent lhs, Extent rhs);
/// For a positive `rhs`.
Extent ceilDiv(Extent lhs, Extent rhs);
/// With the sign of `rhs`.
Extent mod(Extent lhs, Extent rhs);
Extent min(Extent lhs, Extent rhs);
Extent max(Extent lhs, Extent rhs);
Extent product(llvm::ArrayRef<Extent> extents);

/// The quotient, if `rhs` divides `lhs` as polynomials do.
std::optional<Extent> exactDiv(Extent lhs, Extent rhs);

/// Whether `lhs <= rhs` is certain. False means that it may not hold.
bool isProvablyAtMost(Extent lhs, Extent rhs);
inline bool isProvablyLess(Extent lhs, Extent rhs) {
  return isProvablyAtMost(lhs + 1, rhs);
}
inline bool isProvablyUnequal(Extent lhs, Extent rhs) {
  return isProvablyLess(lhs, rhs) || isProvablyLess(rhs, lhs);
}

/// Whether an extent depends on data, beyond its shape.
bool hasCount(Extent extent);

/// The values of `extents`, if all are constants.
std::optional<llvm::SmallVector<int64_t>>
getConstants(llvm::ArrayRef<Extent> extents);

/// "[batch, sequence - 1]"
std::string toString(llvm::ArrayRef<Extent> extents);
llvm::raw_ostream &operator<<(llvm::raw_ostream &os, Extent extent);

/// Parse what `Extent::str` and `toString` print.
mlir::ParseResult parseExtent(mlir::AsmParser &parser, Extent &extent);
mlir::ParseResult parseExtents(mlir::AsmParser &parser, Shape &extents);

} // namespace headwater::graph

template <>
struct llvm::DenseMapInfo<headwater::graph::Extent> {
  using Extent = headwater::graph::Extent;
  static Extent getEmptyKey() { return INT64_MIN + 1; }
  static Extent getTombstoneKey() { return INT64_MIN + 2; }
  static unsigned getHashValue(Extent extent) { return hash_value(extent); }
  static bool isEqual(Extent lhs, Extent rhs) { return lhs == rhs; }
};

#endif // HEADWATER_DIALECT_GRAPH_EXTENT_H
