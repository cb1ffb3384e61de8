"""Batched Monte Carlo tree search, baseline players, and compiled matches between players."""

from purejaxrl.search.action_selection import PUCT, UCT, ActionSelectionRule, Gumbel
from purejaxrl.search.match import Match, play_match
from purejaxrl.search.mcts import MAX_SIMULATIONS, SearchResult, search
from purejaxrl.search.players import GreedyPlayer, Player, RandomPlayer, UCTPlayer, get_named_player

__all__ = [
    "MAX_SIMULATIONS",
    "PUCT",
    "UCT",
    "ActionSelectionRule",
    "GreedyPlayer",
    "Gumbel",
    "Match",
    "Player",
    "RandomPlayer",
    "SearchResult",
    "UCTPlayer",
    "get_named_player",
    "play_match",
    "search",
]
