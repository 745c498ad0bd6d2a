#pragma once

#include <stdint.h>

/// How the rows of a shape are stored.
enum Order { ORDER_ROW_MAJOR = 0, ORDER_COLUMN_MAJOR = 1 };

/// The extent of a matrix.
struct Shape {
  uint32_t rows;
  uint32_t columns;
};
