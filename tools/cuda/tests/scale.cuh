#pragma once

constexpr float kScale = 3.0f;
