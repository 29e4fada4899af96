"""Matrix products and convolutions: one loop nest, and the families of kernels that can run it."""

from __future__ import annotations

from dataclasses import replace

from ..codegen.shader import Context
from ..ir import Call
from ..targets import FLOOR
from .base import Alternative
from .integer_product import integer_alternatives
from .product import MOST_VECTOR_ROWS, Product
from .register_product import RegisterProduct
from .selection import cheapest
from .staged_product import few_rows_alternatives, staged_families, with_matrix_twins
from .stem import stem_families
from .vector_product import vector_alternatives
from .winograd import winograd_families


def contraction_alternatives(node: Call, context: Context) -> list[Alternative]:
    product = Product(node, context)
    few_rows = vector_alternatives(product)
    if product.row.count.high <= MOST_VECTOR_ROWS:
        return [*few_rows, *cheapest([RegisterProduct(product)], replace(context, targets=(FLOOR,)))]
    families = [
        *staged_families(product),
        RegisterProduct(product),
        *stem_families(product),
        *winograd_families(product),
    ]
    tiled = [*few_rows_alternatives(product), *integer_alternatives(node, context), *cheapest(families, context)]
    return [*few_rows, *with_matrix_twins(tiled)]
