// Positions in arrays, as linear expressions in a kernel's loop counters.
//
// A view splits a position into coordinates and puts them together again.
// Because both steps are symbolic, a division is emitted only where an access
// really treats two axes differently, and it is known whether the lanes of a
// vector are adjacent and aligned.

#ifndef HEADWATER_CODEGEN_EMIT_INDEX_H
#define HEADWATER_CODEGEN_EMIT_INDEX_H

#include "KernelBuilder.h"

#include <deque>

namespace headwater::codegen {

/// An integer from 0 up to `size`.
struct Variable {
  unsigned number;
  Extent size;
  /// Where its value is available.
  mlir::Block *block;
  /// Null until a digit is needed.
  Reg value;
  /// A digit is source / divisor % size. The leading one needs no remainder.
  Variable *source = nullptr;
  Extent divisor = 1;
  bool isLeading = true;
};

/// offset + sum(coefficient * variable) + laneStride * lane. No part of it is
/// negative.
struct Index {
  struct Term {
    Variable *variable;
    Extent coefficient;
    bool operator==(const Term &) const = default;
  };

  Extent offset;
  llvm::SmallVector<Term, 3> terms;
  /// 1 if all lanes have the same position.
  unsigned lanes = 1;
  Extent laneStride;

  bool operator==(const Index &) const = default;

  /// 0, 1, ..., lanes - 1
  static Index getLanes(unsigned lanes);
  Index getFirstLane() const { return {offset, terms}; }
  Index operator*(Extent factor) const;
  Extent getMaximum() const;
  /// A power of two that divides the first lane's position.
  unsigned getAlignment() const;
};

/// Owns the variables of one kernel.
class IndexAlgebra {
public:
  explicit IndexAlgebra(KernelBuilder &b) : b(b) {}

  /// A new variable, for a value that is available from here on.
  Index define(Reg value, Extent size);

  /// The same position, from which nothing is hoisted out of the current block.
  Index confine(const Index &index);

  Index add(const Index &lhs, const Index &rhs);

  /// The sum of coordinate[i] * strides[i], for the coordinates of `position`
  /// in `shape`. Fails if its lanes would not be evenly spaced.
  std::optional<Index> remap(Index position, llvm::ArrayRef<Extent> shape,
                             llvm::ArrayRef<Extent> strides);

  /// As `Index::getAlignment`, with what is `assumed`.
  unsigned getAlignment(const Index &index) const;

  /// An extent that a power of two divides, in the code that is being emitted.
  struct Multiple {
    Extent extent;
    unsigned of = 1;
  } assumed;

  /// The outermost block in which all variables of `index` are available.
  mlir::Block *getBlock(const Index &index) const;

  /// The position of the first lane.
  Reg emit(const Index &index);
  Reg emitAllLanes(const Index &index);

private:
  struct Division {
    Index quotient, remainder;
  };

  std::optional<Division> divide(const Index &index, Extent divisor);
  std::optional<Division> divideTerms(const Index &index, Extent divisor);
  std::optional<Division> divideWithCarry(const Index &index, Extent divisor);
  Division divide(Variable *variable, Extent divisor);
  Variable *getDigit(Variable *source, Extent divisor,
                     std::optional<Extent> size);
  Variable *getOpaque(const Index &index);
  bool joinDigits(Index &index);
  Variable *narrowSource(const Variable &digit);
  Reg emit(Variable *variable);

  KernelBuilder &b;
  std::deque<Variable> variables;
  llvm::SmallVector<std::pair<Index, Variable *>> opaques;
};

/// The distance between neighbours along each axis of a row-major array.
graph::Shape getStrides(llvm::ArrayRef<Extent> shape);

} // namespace headwater::codegen

#endif // HEADWATER_CODEGEN_EMIT_INDEX_H
