%% Allocates frames over stale return addresses, and initializes their stack slots late.
-module(calls).
-export([main/1]).

main([Rounds]) ->
    Map = maps:from_list([{{key, I}, I} || I <- lists:seq(1, 100)]),
    loop(list_to_integer(Rounds), Map, lists:seq(1, 20), lists:seq(1, 20)),
    halt().

loop(0, _, _, _) -> ok;
loop(N, Map, A, B) ->
    X = first(N),
    Y = wide(X, N, N + 1, N + 2, N + 3, N + 4),
    Z = late(first(Y), Map, A, B),
    loop(N - 1 + (Z - Z), Map, A, B).

first(N) -> second(N) + 1.
second(N) -> third(N) + 1.
third(N) -> fourth(N) + 1.
fourth(N) -> leaf(N) + 1.
leaf(N) -> N band 63.

wide(A, B, C, D, E, F) ->
    G = leaf(A), H = leaf(B), I = leaf(C), J = leaf(D), K = leaf(E), L = leaf(F),
    A + B + C + D + E + F + G + H + I + J + K + L + leaf(L).

late(N, Map, A, B) ->
    Key = {key, N},
    Value = case Map of #{Key := Found} when A =:= B -> Found; _ -> leaf(N) end,
    Other = case Map of #{{key, 7} := Seven} -> Seven; _ -> 0 end,
    leaf(Value) + Value + Other + N.
