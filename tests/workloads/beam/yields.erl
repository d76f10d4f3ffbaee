%% Exhausts its reductions in most iterations, each time at a different call or return.
-module(yields).
-export([main/1]).

main([Rounds]) ->
    loop(list_to_integer(Rounds), 0),
    halt().

loop(0, Sum) -> Sum;
loop(N, Sum) ->
    %% A time slice has 4,000 reductions.
    erlang:bump_reductions(3999 - N * 7 rem 23),
    loop(N - 1, Sum + first(N)).

first(N) -> second(N) + 1.
second(N) -> third(N) + 1.
third(N) -> leaf(N) + 1.
leaf(N) -> N band 63.
