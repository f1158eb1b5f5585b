# Reads a table, then answers each tolerance on standard input with a line of coefficients.
suppressMessages(library(quantreg))
arguments <- commandArgs(trailingOnly = TRUE)
rows <- as.integer(arguments[2])
features <- as.integer(arguments[3])
table <- file(arguments[1], "rb")
y <- readBin(table, "double", rows)
x <- matrix(readBin(table, "double", rows * features), rows, features)
close(table)
fit <- get(paste0("rq.fit.", arguments[5]))
set.seed(0)
warm_up <- suppressWarnings(fit(cbind(1, rnorm(5000)), rnorm(5000)))
cat("ready\n")
input <- file("stdin", "r")
while (length(tol <- readLines(input, 1))) {
  answer <- try(suppressWarnings(fit(x, y, tau = as.numeric(arguments[4]), eps = as.numeric(tol))), TRUE)
  cat(sprintf("%.17g", if (is.list(answer)) answer$coefficients else rep(NaN, features)), "\n")
}
