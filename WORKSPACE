workspace(name = "ferry")

load("//third_party:repositories.bzl", "ferry_repositories")

ferry_repositories()
