// The algebra of positions.

#include "Index.h"

#include <numeric>

using namespace mlir;
using namespace headwater::codegen;
using namespace headwater::graph;

/// No access needs more alignment than this, in elements.
static constexpr int64_t kMaxAlignment = 64;

Shape headwater::codegen::getStrides(ArrayRef<Extent> shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

static Index asIndex(Variable *variable) {
  return variable->size == 1 ? Index() : Index{0, {{variable, 1}}};
}

Index Index::getLanes(unsigned lanes) {
  return lanes == 1 ? Index() : Index{0, {}, lanes, 1};
}

Index Index::operator*(Extent factor) const {
  if (factor == 0)
    return {};
  Index result{offset * factor, terms, lanes, laneStride * factor};
  for (Term &term : result.terms)
    term.coefficient *= factor;
  return result;
}

Extent Index::getMaximum() const {
  Extent maximum = offset + laneStride * (lanes - 1);
  for (const Term &term : terms)
    maximum += term.coefficient * (term.variable->size - 1);
  return maximum;
}

unsigned Index::getAlignment() const {
  int64_t alignment = kMaxAlignment;
  auto divide = [&](Extent extent) {
    alignment = std::gcd(alignment, extent.getOffset());
    for (const ExtentTerm &term : extent.getTerms())
      alignment = std::gcd(alignment, term.coefficient);
  };
  divide(offset);
  for (const Term &term : terms)
    divide(term.coefficient);
  return alignment;
}

unsigned IndexAlgebra::getAlignment(const Index &index) const {
  if (assumed.of == 1)
    return index.getAlignment();
  auto standIn = [&](Extent &extent) {
    if (std::optional<Extent> times = exactDiv(extent, assumed.extent))
      extent = *times * assumed.of;
  };
  Index alike = index;
  standIn(alike.offset);
  for (Index::Term &term : alike.terms)
    standIn(term.coefficient);
  return alike.getAlignment();
}

//===----------------------------------------------------------------------===//
// Variables
//===----------------------------------------------------------------------===//

Index IndexAlgebra::define(Reg value, Extent size) {
  unsigned number = variables.size();
  return asIndex(&variables.emplace_back(
      Variable{number, size, b.getInsertionBlock(), value}));
}

Index IndexAlgebra::confine(const Index &index) {
  Index confined{index.offset, {}, index.lanes, index.laneStride};
  for (auto [variable, coefficient] : index.terms)
    confined =
        add(confined, define(emit(variable), variable->size) * coefficient);
  return confined;
}

/// Without a size, the digit is the leading one.
Variable *IndexAlgebra::getDigit(Variable *source, Extent divisor,
                                 std::optional<Extent> size) {
  bool isLeading = !size;
  if (isLeading && divisor == 1)
    return source;
  if (isLeading)
    size = exactDiv(source->size, divisor);
  if (!size)
    size = ceilDiv(source->size, divisor);
  for (Variable &known : variables)
    if (known.source == source && known.divisor == divisor &&
        known.size == *size && known.isLeading == isLeading)
      return &known;
  unsigned number = variables.size();
  return &variables.emplace_back(
      Variable{number, *size, source->block, {}, source, divisor, isLeading});
}

/// One variable for the value of a whole expression.
Variable *IndexAlgebra::getOpaque(const Index &index) {
  for (auto &[known, variable] : opaques)
    if (known == index)
      return variable;
  Block *block = getBlock(index);
  Reg value = b.hoistTo(block, [&] { return emit(index); });
  unsigned number = variables.size();
  variables.push_back({number, index.getMaximum() + 1, block, value});
  return opaques.emplace_back(index, &variables.back()).second;
}

Block *IndexAlgebra::getBlock(const Index &index) const {
  Block *block = b.getEntry();
  for (const Index::Term &term : index.terms)
    if (block->getParent()->isAncestor(term.variable->block->getParent()))
      block = term.variable->block;
  return block;
}

//===----------------------------------------------------------------------===//
// Sums and quotients
//===----------------------------------------------------------------------===//

/// x % m + x / m * m = x
bool IndexAlgebra::joinDigits(Index &index) {
  for (Index::Term &low : index.terms) {
    Variable *digit = low.variable;
    if (digit->isLeading)
      continue;
    auto *high = llvm::find_if(index.terms, [&](Index::Term &term) {
      return term.variable->source == digit->source &&
             term.variable->divisor == digit->divisor * digit->size &&
             term.coefficient == low.coefficient * digit->size;
    });
    if (high == index.terms.end())
      continue;
    std::optional<Extent> size;
    if (!high->variable->isLeading)
      size = digit->size * high->variable->size;
    low.variable = getDigit(digit->source, digit->divisor, size);
    index.terms.erase(high);
    return true;
  }
  return false;
}

Index IndexAlgebra::add(const Index &lhs, const Index &rhs) {
  Index sum{lhs.offset + rhs.offset, lhs.terms, std::max(lhs.lanes, rhs.lanes),
            lhs.laneStride + rhs.laneStride};
  for (const Index::Term &term : rhs.terms) {
    auto *same = llvm::find_if(sum.terms, [&](Index::Term &other) {
      return other.variable == term.variable;
    });
    if (same == sum.terms.end())
      sum.terms.push_back(term);
    else
      same->coefficient += term.coefficient;
  }
  while (joinDigits(sum))
    continue;
  llvm::sort(sum.terms, [](const Index::Term &x, const Index::Term &y) {
    return x.variable->number < y.variable->number;
  });
  return sum;
}

IndexAlgebra::Division IndexAlgebra::divide(Variable *variable,
                                            Extent divisor) {
  if (isProvablyAtMost(variable->size, divisor))
    return {{}, asIndex(variable)};
  std::optional<Extent> size;
  if (!variable->isLeading && !(size = exactDiv(variable->size, divisor)))
    variable = getOpaque(asIndex(variable));
  Variable *source = variable->source ? variable->source : variable;
  return {asIndex(getDigit(source, variable->divisor * divisor, size)),
          asIndex(getDigit(source, variable->divisor, divisor))};
}

/// Divides term by term, which is right if the remainders cannot carry.
std::optional<IndexAlgebra::Division>
IndexAlgebra::divideTerms(const Index &index, Extent divisor) {
  // What is fixed, such as a place in a head, tends to lie within what is not.
  auto liesWithin = [&](Extent part) {
    return part.isConstant() && !divisor.isConstant();
  };
  Extent whole = liesWithin(index.offset) ? 0 : floorDiv(index.offset, divisor);
  Index quotient{whole}, remainder{index.offset - whole * divisor};
  Index lanes = Index::getLanes(index.lanes);
  if (std::optional<Extent> stride = exactDiv(index.laneStride, divisor))
    quotient = add(quotient, lanes * *stride);
  else
    remainder = add(remainder, lanes * index.laneStride);

  for (auto [variable, coefficient] : index.terms) {
    if (std::optional<Extent> multiple = exactDiv(coefficient, divisor)) {
      quotient = add(quotient, asIndex(variable) * *multiple);
    } else if (std::optional<Extent> rest = exactDiv(divisor, coefficient);
               rest && !liesWithin(variable->size * coefficient)) {
      Division digits = divide(variable, *rest);
      quotient = add(quotient, digits.quotient);
      remainder = add(remainder, digits.remainder * coefficient);
    } else {
      remainder = add(remainder, asIndex(variable) * coefficient);
    }
  }
  if (!isProvablyLess(remainder.getMaximum(), divisor))
    return std::nullopt;
  return Division{quotient, remainder};
}

/// Dividing by an argument is slow. If a place within a row adds at most the
/// divisor, only the row's start is divided, and each element needs just a
/// test.
std::optional<IndexAlgebra::Division>
IndexAlgebra::divideWithCarry(const Index &index, Extent divisor) {
  Index outer, inner;
  (index.offset.isConstant() ? inner : outer).offset = index.offset;
  for (const Index::Term &term : index.terms)
    (term.coefficient.isConstant() ? inner : outer).terms.push_back(term);
  if (divisor.isConstant() || outer.terms.empty() || inner.terms.empty() ||
      !isProvablyAtMost(inner.getMaximum(), divisor))
    return std::nullopt;

  Division start = *divide(outer, divisor);
  Variable *sum = getOpaque(add(start.remainder, inner));
  Division end = divide(sum, divisor);
  end.quotient = add(start.quotient, end.quotient);
  return end;
}

std::optional<IndexAlgebra::Division> IndexAlgebra::divide(const Index &index,
                                                           Extent divisor) {
  if (std::optional<Division> division = divideTerms(index, divisor))
    return division;
  if (index.lanes == 1) {
    std::optional<Division> division = divideWithCarry(index, divisor);
    return division ? division : divide(getOpaque(index), divisor);
  }

  // Aligned vectors do not straddle a multiple of their length.
  if (index.laneStride != 1 || index.getAlignment() < index.lanes)
    return std::nullopt;
  Index vectors{floorDiv(index.offset, index.lanes), index.terms};
  for (Index::Term &term : vectors.terms)
    term.coefficient = floorDiv(term.coefficient, index.lanes);
  return divideTerms(add(asIndex(getOpaque(vectors)) * index.lanes,
                         Index::getLanes(index.lanes)),
                     divisor);
}

std::optional<Index> IndexAlgebra::remap(Index position, ArrayRef<Extent> shape,
                                         ArrayRef<Extent> strides) {
  // Axes that the strides treat as one need no division between them.
  SmallVector<std::pair<Extent, Extent>> runs;
  for (auto [size, stride] : llvm::zip_equal(shape, strides)) {
    if (size == 1)
      continue;
    if (!runs.empty() && runs.back().second == size * stride)
      runs.back() = {runs.back().first * size, stride};
    else
      runs.emplace_back(size, stride);
  }
  if (runs.empty())
    return Index();

  Index result;
  for (auto [size, stride] : llvm::reverse(llvm::drop_begin(runs))) {
    std::optional<Division> division = divide(position, size);
    if (!division)
      return std::nullopt;
    result = add(result, division->remainder * stride);
    position = division->quotient;
  }
  return add(result, position * runs.front().second);
}

//===----------------------------------------------------------------------===//
// Emission
//===----------------------------------------------------------------------===//

/// Dividing 32 bits takes a third of the instructions.
static bool isSmall(Extent extent) {
  return extent.isConstant() && extent.getOffset() <= INT32_MAX;
}

/// The digit's source, or else a small remainder of it that has the digit too.
/// That is the largest in use, so that all digits share one wide division.
Variable *IndexAlgebra::narrowSource(const Variable &digit) {
  Extent period = digit.divisor * digit.size;
  if (digit.isLeading || isSmall(digit.source->size) || !isSmall(period) ||
      period == 0 || llvm::isPowerOf2_64(period.getOffset()))
    return digit.source;
  int64_t largest = period.getOffset();
  for (const Variable &other : variables)
    if (other.source == digit.source && isSmall(other.divisor) &&
        other.divisor.getOffset() % period.getOffset() == 0)
      largest = std::max(largest, other.divisor.getOffset());
  Variable *low = getDigit(digit.source, 1, largest);
  return low == &digit ? digit.source : low;
}

Reg IndexAlgebra::emit(Variable *variable) {
  if (variable->value)
    return variable->value;
  Variable *source = narrowSource(*variable);
  Reg whole = emit(source);
  Type type = b.getI64Type();
  if (isSmall(source->size) && isSmall(variable->divisor) &&
      isSmall(variable->size))
    type = b.getIntegerType(32, /*isSigned=*/false);
  // A digit may be hoisted out of a loop that an empty axis keeps from running.
  auto getDivisor = [&](Extent extent) {
    return b.convert(b.get(max(extent, 1)), type);
  };
  return variable->value = b.hoistTo(variable->block, [&] {
    Reg digit = b.convert(whole, type);
    Extent range = source->size;
    auto isBelowTwice = [&](Extent divisor) {
      return !divisor.isConstant() && isProvablyAtMost(range, 2 * divisor);
    };
    if (variable->divisor != 1) {
      Reg divisor = getDivisor(variable->divisor);
      digit = isBelowTwice(variable->divisor)
                  ? b.convert(divisor <= digit, type)
                  : quotient(digit, divisor);
    }
    if (!variable->isLeading) {
      Reg size = getDivisor(variable->size);
      digit = isBelowTwice(variable->size)
                  ? where(digit < size, digit, digit - size)
                  : remainder(digit, size);
    }
    return b.convert(digit, b.getI64Type());
  });
}

Reg IndexAlgebra::emit(const Index &index) {
  Reg sum;
  for (auto [variable, coefficient] : index.terms) {
    Reg term = emit(variable);
    if (coefficient != 1)
      term = term * b.get(coefficient);
    sum = sum ? sum + term : term;
  }
  if (!sum)
    return b.get(index.offset);
  return index.offset == 0 ? sum : sum + b.get(index.offset);
}

Reg IndexAlgebra::emitAllLanes(const Index &index) {
  Reg first = emit(index);
  if (index.lanes == 1)
    return first;
  return first + b.getLaneNumbers(index.lanes) * b.get(index.laneStride);
}
