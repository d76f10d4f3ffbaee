# Consumes CPU time below Elixir's standard library, and prints the backtrace with Elixir's names.
defmodule Shop.Cart do
  def total(items), do: Enum.reduce(items, 0, fn item, sum -> sum + price(item) end)

  defp price(item) do
    {_, [_, _ | callers]} = Process.info(self(), :current_stacktrace)

    for {module, function, arity, location} <- callers do
      IO.puts("#{inspect(module)} #{function} #{arity} #{location[:file]} #{location[:line]}")
    end

    spin(item) + 1
  end

  defp spin(0), do: 0
  defp spin(n), do: spin(n - 1)
end

:erlang.system_flag(:backtrace_depth, 64)
Task.async(fn -> Shop.Cart.total([100_000_000]) + 1 end) |> Task.await(:infinity)
